/*
 * The conductor. It steps the workers one operation at a time, and lets the effects of each step arrive before the
 * next. One call at a time may stay blocked while other processes go on; its step is called the sleeper.
 */
#include "run.h"

#include "admit.h"

enum { NOBODY = -1 };

typedef struct {
    trace *trace;
    bool has_preload;
    int ports[ENDS], sleeper, signals_sent;
} conductor;

static const step *sleeping_step(const conductor *c)
{
    return c->sleeper == NOBODY ? NULL : &c->trace->steps[c->sleeper].step;
}

static kernel_socket inspect_end(const conductor *c, int end)
{
    return c->ports[end] ? inspect_socket(c->ports[end], c->ports[PEER(end)]) : (kernel_socket){0};
}

/* Waits until the kernel has delivered all that it was given, and records its sockets. */
static void await_delivery(const conductor *c, kernel_socket *sockets)
{
    double start = now();
    bool is_sending;
    do {
        is_sending = false;
        for (int end = 0; end < ENDS; end++) {
            sockets[end] = inspect_end(c, end);
            is_sending |= sockets[end].is_sending && !is_congested(end);
        }
    } while (is_sending && pause_within(start, patience));
}

/*
 * Waits for each FIN and reset that Linux had delivered by now, since rsock may send them a moment later. One that
 * never comes is no difference yet: that is left to the program's own calls to show.
 */
static void await_endings(const conductor *c, const kernel_socket *on_linux, bool *is_overdue)
{
    for (int end = 0; end < ENDS; end++) {
        if (on_linux[end].ending == OPEN || !is_held(end) || is_congested(end) || is_overdue[end])
            continue;
        for (double start = now(); inspect_end(c, end).ending < on_linux[end].ending && !is_overdue[end];)
            is_overdue[end] = !pause_within(start, patience / 2);
    }
}

static outcome perform(int process, const char *name, int slot, int size, long argument)
{
    send_command(process, name, slot, 0, size, argument);
    return await_outcome(process, false);
}

static bool has_failed(outcome o)
{
    return o.status != RETURNED || o.result.value < 0 || o.result.has_wrong_bytes;
}

/* Sends bytes both ways until they no longer cross TCP. A connection that gets no lane in time goes on without. */
static outcome warm_up(const conductor *c, int client, double limit)
{
    outcome o = {0};
    double start = now();
    for (int bytes = 17;; bytes = 1) {
        kernel_socket before = inspect_end(c, client);
        for (int i = 0; i < 4; i++) {
            /* The client writes, the server reads, the server writes and the client reads. */
            int process, slot;
            find_holder(client + (i == 1 || i == 2), &process, &slot);
            if (has_failed(o = perform(process, i % 2 ? "read_singly" : "write_singly", slot, bytes, 0)))
                return o;
        }
        kernel_socket after = inspect_end(c, client);
        bool is_on_lanes = before.data_segments_in == after.data_segments_in && before.data_segments_out == after.data_segments_out;
        if (!c->has_preload || is_on_lanes || !pause_within(start, limit))
            return o;
    }
}

static outcome make_connection(conductor *c, const step *s)
{
    /* Servers take turns with the ports below the kernel's range for clients, so that TIME_WAIT is never in the way. */
    static int connections_made;
    int end = END_OF(s->slot), port = 10000 + connections_made++ % 20000;
    outcome o;
    if (has_failed(o = perform(s->other, "listen", 0, 0, port)) || has_failed(o = perform(s->process, "dial", s->slot, 0, port)))
        return o;
    shared->ends[end].exists = shared->ends[PEER(end)].exists = true;
    c->ports[end] = o.result.value;
    c->ports[PEER(end)] = port;
    if (has_failed(o = perform(s->other, "accept", FIRST_SLOT(PEER(end)), 0, 0)) || !argument_of(s))
        return o;
    return warm_up(c, end & ~1, 0.2);
}

static outcome pass_descriptor(const step *s)
{
    outcome o = perform(s->process, "send_rights", s->slot, 0, 0);
    int free_slot = shared->processes[s->other].fds[s->slot] < 0 ? s->slot : TWIN(s->slot);
    return has_failed(o) ? o : perform(s->other, "receive_rights", free_slot, 0, 0);
}

static void send_storm(conductor *c, int process)
{
    for (double start = now(); !shared->processes[process].awaits_storm && pause_within(start, patience);)
        continue;
    for (int i = 1; i <= STORM_SIGNALS; i++) {
        queue_signal(process, SIGRTMIN + RESTARTING, ++c->signals_sent);
        if (i % 10 == 0)
            usleep(20);
    }
}

static outcome carry_out(conductor *c, const step *s, const observation *expected)
{
    if (is(s, "connect"))
        return make_connection(c, s);
    if (is(s, "warm_up"))
        return warm_up(c, END_OF(s->slot) & ~1, 0.005);
    if (is(s, "pass"))
        return pass_descriptor(s);
    if (is(s, "kill")) {
        if (sleeping_step(c) && sleeping_step(c)->process == s->process)
            c->sleeper = NOBODY;
        return kill_worker(s->process);
    }
    if (is(s, "sigqueue")) {
        queue_signal(s->process, SIGRTMIN + argument_of(s), ++c->signals_sent);
        await_sleep(s->process);
        return (outcome){.status = RETURNED};
    }
    send_command(s->process, s->operation->name, s->slot, s->other, s->size, argument_of(s));
    if (is(s, "signal_storm"))
        send_storm(c, s->process);
    outcome o = await_outcome(s->process, expected ? expected->outcome.status == BLOCKED : has(s, MAY_BLOCK));
    if (is(s, "fork") && !has_failed(o))
        return adopt_worker(s->other);
    if (is(s, "exec") && !has_failed(o))
        o.result.value = 0; /* The new image has replied with its pid. */
    return o;
}

static void observe_signals(observation *seen, const observation *expected)
{
    for (int i = 0; i < PROCESSES; i++) {
        const process_state *process = &shared->processes[i];
        for (double start = now(); expected && process->signal_count < expected->signals[i].count && pause_within(start, patience);)
            continue;
        seen->signals[i].count = process->signal_count;
        seen->signals[i].digest = process->signal_digest;
    }
}

static void observe_holdings(observation *seen)
{
    enum { NEARLY_FULL_LANE = 192 << 10 };
    const process_state *process = &shared->processes[seen->step.process];
    for (int end = 0; end < ENDS; end++) {
        long unread = shared->ends[end].written - shared->ends[PEER(end)].consumed;
        seen->holds[end] = process->fds[FIRST_SLOT(end)] >= 0 || process->fds[TWIN(FIRST_SLOT(end))] >= 0;
        seen->blocks_near_full_lane[end] = !shared->ends[end].is_nonblocking && unread >= NEARLY_FULL_LANE;
    }
}

static void take_step(conductor *c, observation *seen, const observation *expected)
{
    const step *s = &seen->step;
    int end = END_OF(s->slot);
    long written = shared->ends[end].written;
    kernel_socket before = has(s, WRITES) ? inspect_end(c, end) : (kernel_socket){0};

    observe_holdings(seen);
    seen->outcome = carry_out(c, s, expected);
    seen->epoll_set = shared->processes[s->process].epoll_set;
    await_delivery(c, seen->sockets);
    if ((seen->sleeper = c->sleeper) != NOBODY) {
        bool may_block = !expected || expected->sleeper_outcome.status == BLOCKED;
        seen->sleeper_outcome = await_outcome(sleeping_step(c)->process, may_block);
        if (seen->sleeper_outcome.status != BLOCKED)
            c->sleeper = NOBODY;
        await_delivery(c, seen->sockets);
    }
    if (seen->outcome.status == BLOCKED)
        c->sleeper = seen - c->trace->steps;
    /* A call that failed in another way will not bring the same SIGPIPE, however long the wait. */
    observe_signals(seen, expected && expected->outcome.result.error == seen->outcome.result.error ? expected : NULL);

    /* A blocked write has yet to choose its path, and is not counted. */
    if (has(s, WRITES) && seen->outcome.status != BLOCKED) {
        seen->bytes_written = shared->ends[end].written - written;
        /* The counters of a socket that has closed prove nothing. */
        bool has_counters = seen->sockets[end].ending != CLOSED && seen->outcome.status != DIED;
        long on_tcp = seen->sockets[end].bytes_given - before.bytes_given;
        seen->bytes_on_lane = has_counters ? MAX(seen->bytes_written - on_tcp, 0) : 0;
        seen->took_lane = seen->bytes_written > 0 && has_counters && before.data_segments_out == seen->sockets[end].data_segments_out;
    }
}

void run(const program *p, const char *preload, const trace *reference, trace *t)
{
    conductor c = {.trace = t, .has_preload = preload, .sleeper = NOBODY};
    bool is_overdue[ENDS] = {0};
    choose_buffers(p->has_small_buffers);
    start_workers(preload, p->upgrades_at_once);
    t->count = 0;
    enum verdict verdict = AGREES;
    while (t->count < p->count && verdict == AGREES) {
        int i = t->count++;
        observation *seen = &t->steps[i];
        *seen = (observation){.step = p->steps[i], .sleeper = NOBODY};
        if (admit(&seen->step, sleeping_step(&c), p->has_small_buffers)) {
            double start = now();
            /* Bytes whose write has returned must be visible at once, so a glance gets no time. */
            if (reference && i > 0 && !is(&seen->step, "glance"))
                await_endings(&c, reference->steps[i - 1].sockets, is_overdue);
            take_step(&c, seen, reference ? &reference->steps[i] : NULL);
            seen->seconds = now() - start;
        } else if (i > 0) {
            memcpy(seen->sockets, seen[-1].sockets, sizeof seen->sockets);
        }
        if (reference)
            verdict = compare_newest_step(reference, t);
    }
    t->differs = verdict == DIFFERS;
    stop_workers();
}
