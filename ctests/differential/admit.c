#include "admit.h"

#include "control.h"

#include <sys/socket.h>

enum {
    MOST_UNREAD = 2 * LARGEST, /* Large buffers deliver this much at once. */
    ATOMIC_WRITE = 4096,       /* Loopback delivers a write of this size whole. */
    HIGHEST_LOW_WATER = 10,    /* No program sets a higher SO_RCVLOWAT. */
};

static bool holds(int process, int slot)
{
    return shared->processes[process].fds[slot] >= 0;
}

static long unread_at(int end)
{
    return shared->ends[PEER(end)].written - shared->ends[end].consumed;
}

bool find_holder(int end, int *process, int *slot)
{
    for (*process = 0; *process < PROCESSES; ++*process)
        for (*slot = FIRST_SLOT(end); END_OF(*slot) == end; ++*slot)
            if (is_alive(*process) && holds(*process, *slot))
                return true;
    return false;
}

bool is_held(int end)
{
    return find_holder(end, &(int){0}, &(int){0});
}

bool is_congested(int end)
{
    return shared->ends[end].is_congested || shared->ends[PEER(end)].is_congested;
}

static int ends_held_by(int process)
{
    int count = 0;
    for (int end = 0; end < ENDS; end++)
        count += holds(process, FIRST_SLOT(end)) || holds(process, TWIN(FIRST_SLOT(end)));
    return count;
}

static bool is_open(int end)
{
    return is_held(end) && !shared->ends[end].has_shut_read && !shared->ends[end].has_shut_write;
}

static bool can_act(int process, const step *s, const step *sleeper)
{
    bool is_blocked = sleeper && sleeper->process == process;
    return is_alive(process) && !is_blocked && !(has(s, NEEDS_FILES) && shared->processes[process].has_few_files);
}

/* Says whether the step's processes and descriptors exist, and are in a state to carry it out. */
static bool is_possible(const step *s, const step *sleeper)
{
    int end = END_OF(s->slot);
    if (is(s, "kill") || is(s, "sigqueue"))
        return is_alive(s->process);
    if (!can_act(s->process, s, sleeper) || s->operation->group == INTERNAL || (has(s, ON_SOCKET) && !holds(s->process, s->slot)))
        return false;
    if (is(s, "fork"))
        return !has_started(s->other);
    if (is(s, "connect"))
        return can_act(s->other, s, sleeper) && !shared->ends[end].exists;
    if (is(s, "pass"))
        return can_act(s->other, s, sleeper) && !(holds(s->other, s->slot) && holds(s->other, TWIN(s->slot)));
    if (is(s, "warm_up"))
        return !sleeper && is_open(end) && is_open(PEER(end)) && !unread_at(end) && !unread_at(PEER(end));
    if (is(s, "glance"))
        return unread_at(end) >= HIGHEST_LOW_WATER;
    if (is(s, "drain"))
        return shared->ends[PEER(end)].is_congested;
    if (is(s, "signal_storm"))
        return !shared->processes[s->process].masks_signals;
    return !has(s, DUPLICATES) || !holds(s->process, TWIN(s->slot));
}

static bool is_sure_to_return(const step *s)
{
    if (!has(s, MAY_BLOCK))
        return true;
    if (has(s, WATCHES_ALL))
        return argument_of(s) >= 0;
    bool wants_all = argument_of(s) & MSG_WAITALL || is(s, "fread");
    return has(s, READS) && (argument_of(s) & MSG_DONTWAIT || unread_at(END_OF(s->slot)) >= MAX(wants_all ? s->size : 0, HIGHEST_LOW_WATER));
}

static bool races_with_sleeper(const step *s, const step *sleeper)
{
    /* Two calls that slept at once, or that read the same bytes, could end in either order. */
    if (!is_sure_to_return(s) || (has(s, READS) && has(sleeper, READS) && END_OF(sleeper->slot) == END_OF(s->slot)))
        return true;
    /* A wait on several sockets would wake after any number of them had closed. */
    bool may_close_many = has(s, CLOSES_MANY) || (has(s, WRITES) && shared->processes[s->process].dies_of_sigpipe);
    return has(sleeper, WATCHES_ALL) && may_close_many && s->process != sleeper->process && ends_held_by(s->process) > 1;
}

/*
 * How far a congested connection's bytes have got depends on its buffers. Until it is drained a program may do what
 * it likes with the descriptors and processes, but nothing that would show those bytes or throw some of them away.
 */
static bool depends_on_buffers(const step *s, const step *sleeper)
{
    for (int end = 0; end < ENDS; end++)
        if (is_congested(end) && has(s, WATCHES_ALL))
            return true;
    if (!has(s, ON_SOCKET) || !is_congested(END_OF(s->slot)) || is(s, "drain") || is(s, "glance"))
        return false;
    if (is(s, "shutdown"))
        return argument_of(s) != SHUT_WR || (sleeper && has(sleeper, CONGESTS));
    return has(s, WRITES | READS | OBSERVES) || is(s, "SO_LINGER") || is(s, "SO_RCVLOWAT") || is(s, "warm_up");
}

/* A close has to deliver all of a congested stream, so the writer may have nothing unread and no linger time. */
static bool may_congest(int end, const step *sleeper)
{
    bool has_options = shared->ends[end].has_linger_or_low_water || shared->ends[PEER(end)].has_linger_or_low_water;
    return !sleeper && !has_options && is_open(end) && is_open(PEER(end)) && !unread_at(end);
}

static bool admit_write(step *s, const step *sleeper, bool has_small_buffers)
{
    int end = END_OF(s->slot);
    long room = MAX((has_small_buffers ? SMALL_WINDOW : MOST_UNREAD) - unread_at(PEER(end)), 0);
    if (has_small_buffers && (has(s, CONGESTS) || s->size > room) && may_congest(end, sleeper))
        return shared->ends[end].is_congested = true;
    s->size = MIN(s->size, room);

    /* A sleeper would wake, or a reset would come back, somewhere in the middle of a long write. */
    bool wakes_reader = sleeper && has(sleeper, READS) && END_OF(sleeper->slot) == PEER(end);
    bool is_interrupted = wakes_reader || (sleeper && has(sleeper, WATCHES_ALL)) || !is_held(PEER(end)) || shared->ends[PEER(end)].has_shut_read;
    if (is_interrupted && !(wakes_reader && argument_of(sleeper) == MSG_WAITALL))
        s->size = MIN(s->size, ATOMIC_WRITE);
    return !has(s, CONGESTS) && !(is_interrupted && has(s, PIECEMEAL));
}

bool admit(step *s, const step *sleeper, bool has_small_buffers)
{
    if (!is_possible(s, sleeper) || (sleeper && races_with_sleeper(s, sleeper)) || depends_on_buffers(s, sleeper))
        return false;
    return !has(s, WRITES) || admit_write(s, sleeper, has_small_buffers);
}
