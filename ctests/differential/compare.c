/* Compares a run with the kernel's, and prints the two. Everything has to be equal, unless rules.c says why not. */
#include "rules.h"

#include <sys/wait.h>

long rule_uses[MOST_RULES];

static bool is_same(const comparison *c)
{
    const result *a = &c->expected, *b = &c->got;
    return a->value == b->value && a->error == b->error && a->has_wrong_bytes == b->has_wrong_bytes &&
           a->detail_count == b->detail_count && !memcmp(a->details, b->details, a->detail_count * sizeof *a->details);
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
    if (call_step < 0)
        return AGREES;
    comparison c = {reference, subject, call_step, expected->result, got->result, false};
    /* The rules see a call that did not return as one with no result. Accepting that leaves the runs out of step. */
    if (has(&subject->steps[call_step].step, LISTS_EVENTS) && has_events(expected) != has_events(got) &&
        has_waited_on(has_events(got) ? expected : got)) {
        *(has_events(got) ? &c.expected : &c.got) = (result){0};
        c.parts_ways = true;
    } else if (expected->status == RETURNED && got->status == HUNG) {
        c.got = (result){.value = -1, .error = STILL_WAITING};
        c.parts_ways = true;
    } else if (expected->status == BLOCKED && got->status == RETURNED && !has(&subject->steps[call_step].step, WRITES)) {
        c.expected = (result){.value = -1, .error = STILL_WAITING};
        c.parts_ways = true;
    } else if (expected->status == DIED && WTERMSIG(expected->result.value) == SIGPIPE && got->status == RETURNED && got->result.error != EPIPE) {
        /* SIGPIPE comes with EPIPE, so the rules judge that errno whether or not the program survives the signal. */
        c.expected = (result){.value = -1, .error = EPIPE};
        c.parts_ways = true;
    } else if (expected->status != got->status) {
        return DIFFERS;
    }
    for (int rule = 0; rules[rule].name && !is_same(&c); rule++) {
        rules[rule].apply(&c);
        rule_uses[rule] += is_same(&c);
    }
    return !is_same(&c) ? DIFFERS : c.parts_ways ? PARTS_WAYS : AGREES;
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
        fprintf(out, " with status %ld%s%s", WEXITSTATUS(r->value), r->error ? " after " : "", r->error ? strerrorname_np(r->error) : "");
    else if (o->status == RETURNED)
        fprintf(out, " %ld%s%s%s", r->value, r->error ? " " : "", r->error ? strerrorname_np(r->error) : "", r->has_wrong_bytes ? " WRONG BYTES" : "");
    for (int i = 0; i < r->detail_count; i++) {
        fputs(i ? ", " : " [", out);
        if (has(s, WATCHES_ALL) || is(s, "poll_one"))
            fprintf(out, "%s %#x", slot_name(EVENT_ENTRY(r->details[i]) & ENTRY_SLOT), (unsigned)r->details[i]);
        else
            fprintf(out, "%ld", r->details[i]);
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
