/*
 * The kernel's own byte counters of a TCP socket, by which the tests prove that bytes took a lane.
 *
 * Under the preload, TCP_INFO adds a lane's bytes to these counters, and the C library's syscall() is hooked too.
 * The system call is therefore made here by the instruction itself.
 */
#pragma once

#include <linux/types.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>

/* The C library's `struct tcp_info` ends before the byte counters. These are their offsets in the kernel's. */
enum kernel_tcp_counter { KERNEL_BYTES_RECEIVED = 128, KERNEL_BYTES_SENT = 200 };

/* Returns one counter of the socket, or aborts if the kernel does not give it. */
static inline long kernel_tcp_counter(int fd, enum kernel_tcp_counter counter)
{
    __u64 info[26] = {0};
    socklen_t len = sizeof info;
#if defined(__x86_64__)
    long result = SYS_getsockopt;
    register void *value __asm__("r10") = info;
    register void *length __asm__("r8") = &len;
    __asm__ volatile("syscall"
                     : "+a"(result)
                     : "D"((long)fd), "S"((long)IPPROTO_TCP), "d"((long)TCP_INFO), "r"(value), "r"(length)
                     : "rcx", "r11", "memory");
#elif defined(__aarch64__)
    register long first __asm__("x0") = fd, level __asm__("x1") = IPPROTO_TCP, name __asm__("x2") = TCP_INFO;
    register void *value __asm__("x3") = info, *length __asm__("x4") = &len;
    register long number __asm__("x8") = SYS_getsockopt;
    __asm__ volatile("svc 0" : "+r"(first) : "r"(level), "r"(name), "r"(value), "r"(length), "r"(number) : "memory");
    long result = first;
#else
#error "The tests cannot make a system call on this architecture."
#endif
    if (result || len < sizeof info) {
        fprintf(stderr, "TCP_INFO of descriptor %d: result %ld, length %u\n", fd, result, len);
        abort();
    }
    return info[counter / sizeof *info];
}
