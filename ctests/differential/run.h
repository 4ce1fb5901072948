/* Running a program, comparing two runs of it, and shrinking a program on which they differ. */
#pragma once

#include "control.h"
#include "network.h"

/* A step that takes this long is shown and counted. That fails nothing, since the machine may be to blame. */
#define SLOW_SECONDS 0.9

/* What one step did. */
typedef struct {
    step step;              /* The step as it was carried out, which may be with a smaller size. */
    outcome outcome;
    int sleeper;            /* The earlier step whose call was blocked during this one, or -1. */
    outcome sleeper_outcome;
    struct { unsigned count, digest; } signals[PROCESSES];
    /* The rest is not compared. It says what to wait for, which path the bytes took, and what the rules need. */
    kernel_socket sockets[ENDS];
    int epoll_set;
    bool holds[ENDS]; /* What the process of the step held, as the step began. */
    bool blocks_near_full_lane[ENDS];   /* The end is a blocking socket, and its peer has that much unread. */
    long bytes_written, bytes_on_lane;
    bool took_lane; /* The step wrote, and the kernel sent no data segment. */
    double seconds;
} observation;

typedef struct {
    int count;
    bool differs; /* Whether the last step differs from the reference. */
    observation steps[MOST_STEPS];
} trace;

/*
 * run.c. Runs a program with a preload, or with NULL on the kernel alone. Given a reference, which is a run on the
 * kernel, it waits for what happened there and stops at the first difference.
 */
void run(const program *, const char *preload, const trace *reference, trace *);

/* compare.c. Two runs part ways at a difference that is accepted, but after which they cannot be compared. */
enum verdict { AGREES, PARTS_WAYS, DIFFERS };
enum verdict compare_newest_step(const trace *reference, const trace *);
void print_trace(FILE *, const trace *reference, const trace *);
/* Sums up how the newest step differs, in words that most programs with the same fault share. */
void describe_difference(const trace *reference, const trace *, char *text, size_t size);

typedef struct {
    program program;
    trace reference, subject;
} experiment;

/* shrink.c. Runs the program on the kernel and up to `tries` times with the preload, and says whether they differed. */
bool shows_difference(experiment *, const char *preload, int tries);
/* Says whether the kernel, held to the reference as strictly as rsock is, repeats it several times. */
bool kernel_repeats(const experiment *);
void shrink(experiment *, const char *preload);
