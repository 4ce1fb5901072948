/* Compares a run with the kernel's. Everything has to be equal, except where one of the rules below says why not. */
#include "run.h"

#include <sys/epoll.h>
#include <sys/wait.h>

/* The results of one call in both runs. A rule may edit these copies to remove a difference that it accepts. */
typedef struct {
    const trace *reference, *subject;
    int call; /* The step that made the call. It ended in the subject's newest step. */
    result expected, got;
} comparison;

static bool is_same_result(const result *a, const result *b)
{
    return a->value == b->value && a->error == b->error && a->has_wrong_bytes == b->has_wrong_bytes &&
           a->detail_count == b->detail_count && !memcmp(a->details, b->details, a->detail_count * sizeof *a->details);
}

static const step *step_of(const comparison *c)
{
    return &c->subject->steps[c->call].step;
}

/* Returns the step in which the call's epoll set was last waited on, or -1. */
static int previous_wait(const comparison *c)
{
    const observation *steps = c->reference->steps;
    int i = c->call - 1;
    while (i >= 0 && !(has(&steps[i].step, LISTS_EVENTS) && steps[i].outcome.status != SKIPPED &&
                       steps[i].outcome.result.value >= 0 && steps[i].epoll_set == steps[c->call].epoll_set))
        i--;
    return i;
}

/* Says whether an end may have moved between TCP and a lane since its epoll set was last waited on. */
static bool may_have_changed_path(const comparison *c, int end)
{
    const observation *steps = c->subject->steps;
    int newest = c->subject->count - 1, since = previous_wait(c);
    if (since < 1)
        return true;
    /* A change takes a moment, so one that began before that wait counts until a write has shown the lane in use. */
    bool has_seen_lane = false;
    for (int i = newest; i > 0; i--) {
        const step *s = &steps[i].step;
        const kernel_socket *after = &steps[i].sockets[end], *before = &steps[i - 1].sockets[end];
        if (has_seen_lane && i < since)
            return false;
        bool is_plain = has(s, OBSERVES | READS | WRITES) && s->operation->group != STDIO && !is(s, "recvmmsg");
        if (steps[i].outcome.status != SKIPPED && !is_plain)
            return true;
        if (after->data_segments_in != before->data_segments_in || after->data_segments_out != before->data_segments_out)
            return true;
        has_seen_lane |= i < since && steps[i].took_lane && END_OF(s->slot) == PEER(end);
    }
    return true;
}

static bool lists_entry(const result *r, int entry)
{
    for (int i = 0; i < r->detail_count; i++)
        if (EVENT_ENTRY(r->details[i]) == entry)
            return true;
    return false;
}

/*
 * When a connection changes path, an EPOLLET entry that is still ready may be reported once more. epoll(7) allows
 * that: a program must be ready for an event that brings nothing new.
 */
static void extra_edge_at_path_change(comparison *c)
{
    if (!has(step_of(c), LISTS_EVENTS) || c->got.value < 0)
        return;
    int kept = 0;
    for (int i = 0; i < c->got.detail_count; i++) {
        int entry = EVENT_ENTRY(c->got.details[i]);
        if (!(entry & ENTRY_IS_EDGE) || lists_entry(&c->expected, entry) || !may_have_changed_path(c, END_OF(entry & ENTRY_SLOT)))
            c->got.details[kept++] = c->got.details[i];
    }
    c->got.value = c->got.detail_count = kept;
}

/* Says whether both runs have reported an entry as writable, and nothing since could have made that news again. */
static bool is_known_writable(const comparison *c, int entry)
{
    for (int i = c->subject->count - 2; i >= 0; i--) {
        const observation *seen = &c->subject->steps[i];
        if (seen->outcome.status == SKIPPED)
            continue;
        if (is(&seen->step, "drain") || (seen->step.operation->group == EPOLL && has(&seen->step, ON_SOCKET) && seen->step.slot == (entry & ENTRY_SLOT)))
            return false;
        for (int event = 0; has(&seen->step, LISTS_EVENTS) && event < seen->outcome.result.detail_count; event++) {
            long detail = seen->outcome.result.details[event];
            if (EVENT_ENTRY(detail) == entry && detail & EPOLLOUT && seen->epoll_set == c->subject->steps[c->call].epoll_set)
                return true;
        }
    }
    return false;
}

/*
 * Linux wakes an EPOLLET entry when bytes arrive. If the program reads them before it waits, Linux reports what else
 * is true, which is an EPOLLOUT that the program has had already. rsock may leave that out. It may leave out no other edge.
 */
static void repeated_writable_edge(comparison *c)
{
    if (!has(step_of(c), LISTS_EVENTS) || c->expected.value < 0)
        return;
    int kept = 0;
    for (int i = 0; i < c->expected.detail_count; i++) {
        long detail = c->expected.details[i];
        int entry = EVENT_ENTRY(detail);
        if (!(entry & ENTRY_IS_EDGE) || detail != EVENT_DETAIL(entry, EPOLLOUT) || lists_entry(&c->got, entry) || !is_known_writable(c, entry))
            c->expected.details[kept++] = detail;
    }
    c->expected.value = c->expected.detail_count = kept;
}

static int compare_details(const void *a, const void *b)
{
    return (*(const long *)a > *(const long *)b) - (*(const long *)a < *(const long *)b);
}

/* Says whether the set was empty at its last wait, and only writes have happened since, all by the same path. */
static bool has_only_arrivals(const comparison *c)
{
    int since = previous_wait(c), on_lanes = 0, writes = 0;
    if (since < 0 || c->reference->steps[since].outcome.status != RETURNED || c->reference->steps[since].outcome.result.value != 0)
        return false;
    for (int i = since + 1; i < c->call; i++) {
        const observation *seen = &c->subject->steps[i];
        if (seen->outcome.status == SKIPPED)
            continue;
        if (!has(&seen->step, WRITES) || seen->outcome.status != RETURNED)
            return false;
        writes++;
        on_lanes += seen->took_lane;
    }
    return on_lanes == writes;
}

/*
 * Sockets must be listed in the order in which their bytes arrived on lanes. Any other order that Linux shows comes
 * from the history of its ready list, from the order in which it wakes two entries for one socket, or from a race
 * between two paths, and no program can count on it.
 */
static void epoll_order_without_arrivals(comparison *c)
{
    if (!has(step_of(c), LISTS_EVENTS) || c->got.detail_count != c->expected.detail_count)
        return;
    for (int i = 0; i < c->got.detail_count && has_only_arrivals(c); i++)
        if (END_OF(EVENT_ENTRY(c->got.details[i]) & ENTRY_SLOT) != END_OF(EVENT_ENTRY(c->expected.details[i]) & ENTRY_SLOT))
            return;
    qsort(c->expected.details, c->expected.detail_count, sizeof(long), compare_details);
    qsort(c->got.details, c->got.detail_count, sizeof(long), compare_details);
}

#define RULE(function) {#function, function}
static const struct {
    const char *name;
    void (*apply)(comparison *);
} rules[MOST_RULES] = {RULE(extra_edge_at_path_change), RULE(repeated_writable_edge), RULE(epoll_order_without_arrivals)};

long rule_uses[MOST_RULES];

const char *rule_name(int rule)
{
    return rule < MOST_RULES ? rules[rule].name : NULL;
}

static bool has_events(const outcome *o)
{
    return o->status == RETURNED && o->result.value > 0;
}

/* Says whether a wait found nothing to report, and so went on waiting or let a signal in. */
static bool has_waited_on(const outcome *o)
{
    return o->status == BLOCKED || o->status == HUNG || (o->status == RETURNED && o->result.error == EINTR);
}

static enum verdict compare_outcomes(const trace *reference, const trace *subject, int call_step, const outcome *expected, const outcome *got)
{
    comparison c = {reference, subject, call_step, expected->result, got->result};
    /* The rules may accept an event that ended a wait in only one of the runs, but the runs are then out of step. */
    bool ends_one_wait = call_step >= 0 && has(step_of(&c), LISTS_EVENTS) &&
                         ((has_events(expected) && has_waited_on(got)) || (has_events(got) && has_waited_on(expected)));
    if (ends_one_wait)
        *(has_events(got) ? &c.expected : &c.got) = (result){0};
    else if (expected->status != got->status)
        return DIFFERS;
    for (int rule = 0; rule_name(rule) && !is_same_result(&c.expected, &c.got); rule++) {
        rules[rule].apply(&c);
        rule_uses[rule] += is_same_result(&c.expected, &c.got);
    }
    return !is_same_result(&c.expected, &c.got) ? DIFFERS : ends_one_wait ? PARTS_WAYS : AGREES;
}

enum aspect { THE_CALL, THE_SLEEPER, THE_SIGNALS };

static enum verdict compare_aspects(const trace *reference, const trace *subject, enum aspect *aspect)
{
    int i = subject->count - 1;
    const observation *expected = &reference->steps[i], *got = &subject->steps[i];
    *aspect = THE_CALL;
    enum verdict verdict = compare_outcomes(reference, subject, i, &expected->outcome, &got->outcome);
    if (verdict != AGREES)
        return verdict;
    *aspect = THE_SLEEPER;
    verdict = compare_outcomes(reference, subject, got->sleeper, &expected->sleeper_outcome, &got->sleeper_outcome);
    if (verdict != AGREES)
        return verdict;
    *aspect = THE_SIGNALS;
    return memcmp(expected->signals, got->signals, sizeof got->signals) ? DIFFERS : AGREES;
}

enum verdict compare_newest_step(const trace *reference, const trace *subject)
{
    return compare_aspects(reference, subject, &(enum aspect){0});
}

static const char *const status_names[] = {"is skipped", "returns", "blocks", "hangs", "dies"};

static const char *outcome_kind(const outcome *o)
{
    if (o->status != RETURNED)
        return status_names[o->status];
    return o->result.has_wrong_bytes ? "wrong bytes" : o->result.error ? strerrorname_np(o->result.error) : o->result.value ? "a count" : "0";
}

void describe_difference(const trace *reference, const trace *subject, char *text, size_t size)
{
    const observation *expected = &reference->steps[subject->count - 1], *got = &subject->steps[subject->count - 1];
    enum aspect aspect;
    compare_aspects(reference, subject, &aspect);
    const step *s = aspect == THE_SLEEPER ? &subject->steps[got->sleeper].step : &got->step;
    const char *name = has(s, READS) ? "a read" : has(s, WRITES) ? "a write" : has(s, LISTS_EVENTS) ? "epoll" : has(s, WATCHES_ALL) ? "a wait" : s->operation->name;
    if (aspect == THE_SIGNALS)
        snprintf(text, size, "%s: other signals", name);
    else if (aspect == THE_SLEEPER)
        snprintf(text, size, "%s that blocked: %s on Linux, %s under rsock", name, outcome_kind(&expected->sleeper_outcome), outcome_kind(&got->sleeper_outcome));
    else
        snprintf(text, size, "%s: %s on Linux, %s under rsock", name, outcome_kind(&expected->outcome), outcome_kind(&got->outcome));
}

static void print_outcome(FILE *out, const step *s, const outcome *o)
{
    const result *r = &o->result;
    fputs(status_names[o->status], out);
    if (o->status == DIED && WIFSIGNALED(r->value))
        fprintf(out, " of SIG%s", sigabbrev_np(WTERMSIG(r->value)) ?: "RT");
    else if (o->status == DIED)
        fprintf(out, " with status %ld", WEXITSTATUS(r->value));
    else if (o->status == RETURNED)
        fprintf(out, " %ld%s%s%s", r->value, r->error ? " " : "", r->error ? strerrorname_np(r->error) : "", r->has_wrong_bytes ? " WRONG BYTES" : "");
    for (int i = 0; i < r->detail_count; i++) {
        fputs(i ? ", " : " [", out);
        if (has(s, LISTS_EVENTS))
            fprintf(out, "%s %#x", slot_name(EVENT_ENTRY(r->details[i]) & ENTRY_SLOT), (unsigned)r->details[i]);
        else
            fprintf(out, has(s, WATCHES_ALL) || is(s, "poll_one") ? "%#lx" : "%ld", r->details[i]);
    }
    fputs(r->detail_count ? "]" : "", out);
}

static void print_observation(FILE *out, const trace *t, int i, bool shows_signals)
{
    const observation *seen = &t->steps[i];
    print_outcome(out, &seen->step, &seen->outcome);
    if (seen->sleeper >= 0) {
        const step *sleeper = &t->steps[seen->sleeper].step;
        fprintf(out, "; p%d's %s ", sleeper->process, sleeper->operation->name);
        print_outcome(out, sleeper, &seen->sleeper_outcome);
    }
    for (int process = 0; process < PROCESSES && shows_signals; process++)
        if (seen->signals[process].count)
            fprintf(out, "; p%d has had %u signals, digest %08x", process, seen->signals[process].count, seen->signals[process].digest);
    if (seen->seconds >= SLOW_SECONDS)
        fprintf(out, " (after %.1f s)", seen->seconds);
    fputs(seen->took_lane ? " (on a lane)\n" : "\n", out);
}

void print_trace(FILE *out, const trace *reference, const trace *subject)
{
    enum { COLUMN = 44 };
    for (int i = 0; i < subject->count; i++) {
        bool differs = subject->differs && i == subject->count - 1;
        if (subject->steps[i].outcome.status == SKIPPED && !differs)
            continue;
        fputs("    ", out);
        int width = print_step(out, &subject->steps[i].step);
        fprintf(out, "%*s", MAX(COLUMN - width, 1), "");
        if (differs) {
            fputs("Linux: ", out);
            print_observation(out, reference, i, true);
            fprintf(out, "    %*srsock: ", COLUMN, "");
        }
        print_observation(out, subject, i, differs);
    }
}
