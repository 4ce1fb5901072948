/* How the conductor starts, commands, watches and ends its workers. */
#pragma once

#include "worker.h"

enum status { SKIPPED, RETURNED, BLOCKED, HUNG, DIED };

/* What became of a command. The value of a process that died is its wait status. */
typedef struct {
    enum status status;
    result result;
} outcome;

/* How long the conductor waits for something that has to happen, in seconds. */
extern double patience;

double now(void);
/* Yields or sleeps between two looks at something, and returns false once `limit` seconds have passed since `start`. */
bool pause_within(double start, double limit);

/* Makes the files that every run needs. It is called once. */
void prepare_workers(void);
/* Starts processes 0 and 1. A NULL preload runs them on the kernel alone. */
void start_workers(const char *preload, bool upgrades_at_once);
/* Takes charge of a worker that has just been spawned or forked. */
outcome adopt_worker(int process);
void stop_workers(void);

bool has_started(int process);
bool is_alive(int process);
void send_command(int process, const char *name, int slot, int other, int size, long argument);
/* Waits for the end of the process's call or, if `may_block`, until it sleeps in that call with no time-out. */
outcome await_outcome(int process, bool may_block);
/* Waits until the process sleeps, which means that it has handled the signals that it can. */
void await_sleep(int process);
void queue_signal(int process, int number, int value);
outcome kill_worker(int process);
