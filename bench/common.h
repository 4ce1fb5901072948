/* What the measured programs have in common: pinned processes, whole reads and writes, a clock, a timed loop. */
#pragma once

#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s (%m)\n", __FILE__, __LINE__, #condition), _exit(1)))

enum { SMALL = 64, LARGE = 64 << 10 };

static inline double seconds_now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* To the CPU of this number, or to none if it is negative. */
static inline void pin(int cpu)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    if (cpu >= 0) {
        CPU_SET(cpu, &set);
        CHECK(!sched_setaffinity(0, sizeof set, &set));
    }
}

/* A child that ends with its parent. */
static inline pid_t fork_helper(void)
{
    pid_t child = fork();
    CHECK(child > 0 || (!child && !prctl(PR_SET_PDEATHSIG, SIGKILL)));
    return child;
}

static inline void put(int to, const void *from, size_t len)
{
    for (ssize_t sent; len; len -= sent, from += sent)
        CHECK((sent = write(to, from, len)) > 0);
}

static inline void get(int from, void *into, size_t len)
{
    for (ssize_t got; len; len -= got, into += got)
        CHECK((got = read(from, into, len)) > 0);
}

/* Repeats `step` for so long, and returns the count. Batches grow until the clock costs nothing. */
static inline long repeat(double seconds, void (*step)(void))
{
    long count = 0;
    for (double end = seconds_now() + seconds; !count || seconds_now() < end;)
        for (long batch = count / 64 + 1; batch--; count++)
            step();
    return count;
}
