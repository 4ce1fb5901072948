/* Decides which steps run. A step is skipped if it cannot be carried out, or if Linux could answer it in two ways. */
#pragma once

#include "program.h"

/* Says whether the step may run while `sleeper`, if there is one, is blocked. It may make a write smaller. */
bool admit(step *, const step *sleeper, bool has_small_buffers);

/* Finds a process and a slot that hold an end. */
bool find_holder(int end, int *process, int *slot);
bool is_held(int end);
/* Says whether either direction of the end's connection is congested. */
bool is_congested(int end);
