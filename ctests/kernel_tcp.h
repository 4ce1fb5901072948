/*
 * The kernel's own sockets, and their byte counters, by which the tests prove that bytes took a lane.
 *
 * Under the preload, TCP_INFO adds a lane's bytes to these counters, and the C library's syscall() is hooked too.
 * System calls are therefore made here by the instruction itself.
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

/* A socket that the preload does not know, as a peer without rsock has. */
static inline int unseen_socket(int family, int type)
{
    return unseen_call(SYS_socket, family, type, 0, 0, 0);
}

/* Returns one counter of the socket, or aborts if the kernel does not give it. */
static inline long kernel_tcp_counter(int fd, enum kernel_tcp_counter counter)
{
    __u64 info[26] = {0};
    socklen_t len = sizeof info;
    long result = unseen_call(SYS_getsockopt, fd, IPPROTO_TCP, TCP_INFO, (long)info, (long)&len);
    if (result || len < sizeof info) {
        fprintf(stderr, "TCP_INFO of descriptor %d: result %ld, length %u\n", fd, result, len);
        abort();
    }
    return info[counter / sizeof *info];
}
