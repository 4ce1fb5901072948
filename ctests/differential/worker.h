/* What the conductor and its workers share. A worker is one process of the program under test. */
#pragma once

#include "../unseen_call.h"
#include "program.h"

#include <signal.h>

/* Every worker inherits these descriptors. Process n takes its commands from FIRST_CHANNEL_FD + n. */
enum { SHARED_FD = 3, PATTERN_FD, SCRATCH_FD, PASS_IN_FD, PASS_OUT_FD, FIRST_CHANNEL_FD,
       FIRST_FREE_FD = FIRST_CHANNEL_FD + PROCESSES };

/* The real-time signals, counted from SIGRTMIN, whose handlers are installed without and with SA_RESTART. */
enum { INTERRUPTING, RESTARTING };
enum { STORM_SIGNALS = 60, MOST_DETAILS = 2 * SLOTS };

/*
 * All streams are cut from one random sequence with this prime period, each from a place of its own. The file
 * PATTERN_FD holds the period and LARGEST bytes more, so the bytes of any one call lie together.
 */
enum { PATTERN_PERIOD = 1000003, PATTERN_SIZE = PATTERN_PERIOD + LARGEST };

typedef struct {
    int fds[SLOTS], epoll_fd; /* They are -1 when closed. */
    int epoll_set;            /* The process that made the epoll set, which its children share. */
    bool has_few_files, masks_signals, dies_of_sigpipe;
    volatile bool call_times_out;     /* The call under way ends soon by itself, so its sleep is not a block. */
    volatile bool awaits_storm;
    volatile int error_at_exit;       /* The errno of a write that failed while the process was exiting. */
    volatile unsigned signal_count;   /* How many signals its handlers have seen. */
    volatile unsigned signal_digest;  /* A hash of their numbers and values, in order. */
} process_state;

typedef struct {
    long written, consumed; /* The bytes that this end has written, and those that it has read. */
    bool exists, is_nonblocking, has_shut_read, has_shut_write, has_linger_or_low_water;
    bool is_congested; /* Some of what this end has written may be waiting for room at its peer. */
} end_state;

/* This lies in shared memory, where it survives exec and SIGKILL. */
typedef struct {
    process_state processes[PROCESSES];
    end_state ends[ENDS];
} shared_state;

typedef struct {
    char operation[24];
    int slot, other, size;
    long argument;
} command;

/* What a call gave. All of it is compared. */
typedef struct {
    long value;
    int error;
    bool has_wrong_bytes;
    int detail_count;
    long details[MOST_DETAILS];
} result;

/* A socket's events as a detail. The entry says which slot they are for, and whether it was registered with EPOLLET. */
#define EVENT_DETAIL(entry, events) ((long)(entry) << 32 | (events))
#define EVENT_ENTRY(detail) ((int)((detail) >> 32))
enum { ENTRY_SLOT = 0xff, ENTRY_IS_EDGE = 0x100 };

/* What an operation is given in the worker. It returns the call's value, with errno set if that is negative. */
typedef struct call {
    int fd, slot, other, size;
    long argument;
    result result;
} call;

extern const operation transfer_operations[], readiness_operations[], descriptor_operations[], process_operations[];

extern shared_state *shared;
extern process_state *self;
extern const unsigned char *pattern;

/* Serves the commands for a process until that ends. Its first reply, which has its pid, says that it is ready. */
_Noreturn void worker_main(int process);
void become_process(int process);
int own_process(void);
void add_detail(call *, long detail);
/* Returns the next bytes that the call's socket has to write. */
const unsigned char *outgoing(const call *);
void handle_signal(int number, int flags);
