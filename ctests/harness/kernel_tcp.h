/*
 * The kernel's own sockets, and their byte counters, by which the tests prove that bytes took a lane.
 *
 * Under the preload, TCP_INFO adds a lane's bytes to these counters, and the C library's syscall() is hooked too.
 * The system calls here therefore pass no hook.
 */
#pragma once

#include "../unseen_call.h"

#include <linux/types.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>

/* The C library's `struct tcp_info` ends before the byte counters. These are their offsets in the kernel's. */
enum kernel_tcp_counter { KERNEL_BYTES_RECEIVED = 128, KERNEL_BYTES_SENT = 200 };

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
