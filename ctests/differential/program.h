/* A program is a list of steps. Each step names an operation, the process that performs it and its arguments. */
#pragma once

#include <errno.h>
#include <error.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

/* Ends the tester, with status 2, when something that it needs for itself fails. */
#define REQUIRE(condition) ((condition) ? (void)0 : error_at_line(2, errno, __FILE__, __LINE__, "%s", #condition))
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/*
 * Connection n has two ends: 2n is the client and 2n + 1 the server. A process has two slots for each end, so that
 * it can hold a descriptor and a duplicate of it. In a program's text the slots are c0, c0+, s0, s0+, c1 and so on.
 */
enum { PROCESSES = 4, CONNECTIONS = 3, ENDS = 2 * CONNECTIONS, SLOTS = 2 * ENDS, MOST_STEPS = 128, LARGEST = 1 << 20 };
#define END_OF(slot) ((slot) / 2)
#define FIRST_SLOT(end) (2 * (end))
#define TWIN(slot) ((slot) ^ 1)
#define PEER(end) ((end) ^ 1)

/* Small buffers take SMALL_WINDOW bytes at the receiver at once. More than that congests a connection. */
enum { SMALL_WINDOW = 32 << 10 };

/* What the generator, the conductor and the comparison need to know of an operation. */
enum trait {
    ON_SOCKET = 1 << 0,     /* It needs a descriptor in the step's slot. */
    SIZED = 1 << 1,         /* It uses the step's size. */
    WITH_OTHER = 1 << 2,    /* It involves the step's other process. */
    WRITES = 1 << 3,
    READS = 1 << 4,
    PIECEMEAL = 1 << 5,     /* It writes with several system calls, between which the peer may act. */
    MAY_BLOCK = 1 << 6,
    WATCHES_ALL = 1 << 7,   /* It waits on all the sockets of its process. */
    LISTS_EVENTS = 1 << 8,  /* Its details are epoll events. */
    CLOSES = 1 << 9,        /* It empties the slot. */
    DUPLICATES = 1 << 10,   /* It fills the slot's twin. */
    ENDS_PROCESS = 1 << 11,
    CLOSES_MANY = 1 << 12,  /* It can close several sockets, in no promised order. */
    NEEDS_FILES = 1 << 13,  /* It cannot be carried out under a tiny RLIMIT_NOFILE. */
    OBSERVES = 1 << 14,     /* It only asks, and gives a connection no reason to change its path. */
    CONGESTS = 1 << 15,     /* It writes more than small buffers can hold. */
};

/* Each program draws on a random choice of these groups, so that no common fault hides the rarer ones. */
enum group { BASIC, VECTORS, FILES, STDIO, POLLING, EPOLL, DESCRIPTORS, RAW_CLOSE, PASSING, FLAGS, OPTIONS, COUNTERS,
             ENDING, FORKING, HELPERS, EXEC, EXITS, SIGNALS, LIMITS, CONGESTION, GROUPS, INTERNAL = GROUPS };

typedef struct {
    const char *name;
    long value;
} choice;
#define CHOICES(...) ((const choice[]){__VA_ARGS__, {NULL, 0}})
#define NAMED(constant) {#constant, constant}

struct call;
typedef struct {
    const char *name;
    enum group group;
    int weight, traits;
    long (*perform)(struct call *); /* It runs in the worker. The conductor carries out an operation without one. */
    const choice *choices;          /* The values of its argument, if it has one. */
} operation;

typedef struct {
    const operation *operation;
    int process, other, slot, size, choice;
} step;

typedef struct {
    bool upgrades_at_once; /* Whether it runs with RSOCK_UPGRADE_AFTER=0, or with the default settings. */
    bool has_small_buffers; /* Whether TCP's buffers start at their usual size, so that a connection can be congested. */
    int count;
    step steps[MOST_STEPS];
} program;

/* Returns the operations one by one, and NULL after the last. */
const operation *operation_at(int index);
const operation *operation_named(const char *name);
int choice_count(const operation *);
int choice_named(const operation *, const char *name);

static inline bool has(const step *s, int traits) { return s->operation->traits & traits; }
static inline bool is(const step *s, const char *name) { return !strcmp(s->operation->name, name); }
static inline long argument_of(const step *s) { return s->operation->choices ? s->operation->choices[s->choice].value : 0; }

const char *slot_name(int slot);
int print_step(FILE *, const step *);
void print_program(FILE *, const program *);
/* Reads what print_program wrote, and ends the tester on a mistake. */
void parse_program(const char *text, program *);

/* generate.c. The operations named in `excluded`, a list with commas, are left out. */
void generate(uint64_t seed, const char *excluded, program *);
