/* The differences from Linux that the tester accepts. */
#pragma once

#include "run.h"

/* The results of one call in both runs. A rule edits these copies to remove a difference that it accepts. */
typedef struct {
    const trace *reference, *subject;
    int call; /* The step that made the call. It ended in the subject's newest step. */
    result expected, got;
    bool parts_ways; /* A rule sets this if the steps that follow can no longer be compared. */
} comparison;

/* This stands for the errno of a call that has returned on Linux, and not under rsock. */
enum { STILL_WAITING = -1 };

/* The last rule has no name. */
enum { MOST_RULES = 20 };
extern const struct rule {
    const char *name;
    void (*apply)(comparison *);
} rules[MOST_RULES];

/* compare.c counts here how often each rule has settled a difference. */
extern long rule_uses[MOST_RULES];
