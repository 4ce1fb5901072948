/* The C library's syscall() is hooked too, so this makes the call by the instruction itself. */
#pragma once

#include <sys/syscall.h>

/* Makes a system call that no hook sees. A failure gives the negated errno. */
static inline long unseen_call(long number, long a, long b, long c, long d, long e)
{
#if defined(__x86_64__)
    register long fourth __asm__("r10") = d, fifth __asm__("r8") = e;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(fourth), "r"(fifth) : "rcx", "r11", "memory");
    return number;
#elif defined(__aarch64__)
    register long first __asm__("x0") = a, second __asm__("x1") = b, third __asm__("x2") = c;
    register long fourth __asm__("x3") = d, fifth __asm__("x4") = e, call __asm__("x8") = number;
    __asm__ volatile("svc 0" : "+r"(first) : "r"(second), "r"(third), "r"(fourth), "r"(fifth), "r"(call) : "memory");
    return first;
#else
#error "The tests cannot make a system call on this architecture."
#endif
}
