/* Makes sure of a difference, and shrinks the program that shows it. */
#include "run.h"

enum { KERNEL_REPEATS = 8, SHRINK_SECONDS = 40 };

bool shows_difference(experiment *e, const char *preload, int tries)
{
    run(&e->program, NULL, NULL, &e->reference);
    do
        run(&e->program, preload, &e->reference, &e->subject);
    while (!e->subject.differs && --tries > 0);
    return e->subject.differs;
}

bool kernel_repeats(const experiment *e)
{
    static trace again;
    program prefix = e->program;
    prefix.count = e->subject.count;
    for (int i = 0; i < KERNEL_REPEATS; i++) {
        run(&prefix, NULL, &e->reference, &again);
        if (again.differs || again.count < prefix.count)
            return false;
    }
    return true;
}

/* Keeps only the steps that were carried out, up to the difference. */
static void trim(experiment *e, program *trimmed)
{
    *trimmed = e->program;
    trimmed->count = 0;
    for (int i = 0; i < e->subject.count; i++)
        if (e->reference.steps[i].outcome.status != SKIPPED)
            trimmed->steps[trimmed->count++] = e->reference.steps[i].step;
}

typedef struct {
    const char *preload;
    program smallest;
    char difference[128];
    double deadline;
} shrinker;

/* Adopts a candidate if it shows the same kind of difference. */
static bool try_candidate(shrinker *s, const program *candidate)
{
    static experiment e;
    char difference[sizeof s->difference];
    e.program = *candidate;
    if (now() > s->deadline || !shows_difference(&e, s->preload, 2))
        return false;
    describe_difference(&e.reference, &e.subject, difference, sizeof difference);
    if (strcmp(difference, s->difference))
        return false;
    trim(&e, &s->smallest);
    return true;
}

static bool remove_steps(shrinker *s, int length)
{
    bool has_shrunk = false;
    for (int end = s->smallest.count - 1; end > 0; end = MIN(end - length, s->smallest.count - 1)) {
        program candidate = s->smallest;
        int start = MAX(end - length, 0);
        memmove(&candidate.steps[start], &candidate.steps[end], (candidate.count - end) * sizeof(step));
        candidate.count -= end - start;
        has_shrunk |= try_candidate(s, &candidate);
    }
    return has_shrunk;
}

/* Tries plain calls in place of their variants, and small sizes in place of large ones. */
static void simplify_steps(shrinker *s)
{
    for (int i = 0; i < s->smallest.count; i++) {
        program candidate = s->smallest;
        step *changed = &candidate.steps[i];
        if (has(changed, SIZED) && !is(changed, "write") && !is(changed, "read")) {
            changed->operation = operation_named(has(changed, WRITES) ? "write" : "read");
            changed->choice = 0;
            try_candidate(s, &candidate);
        }
        for (int size = 10; i < s->smallest.count && has(changed, SIZED) && size < s->smallest.steps[i].size; size *= 100) {
            candidate = s->smallest;
            changed->size = size;
            try_candidate(s, &candidate);
        }
    }
}

void shrink(experiment *e, const char *preload)
{
    static experiment shrunk;
    shrinker s = {.preload = preload, .deadline = now() + SHRINK_SECONDS};
    describe_difference(&e->reference, &e->subject, s.difference, sizeof s.difference);
    trim(e, &s.smallest);

    /* Hangs would make this slow, so it waits less. The result then has to show its difference with full patience. */
    double full_patience = patience;
    patience = MIN(patience, 0.4);
    for (int length = s.smallest.count / 2; length > 1; length /= 2)
        remove_steps(&s, length);
    while (remove_steps(&s, 1))
        continue;
    simplify_steps(&s);
    patience = full_patience;

    shrunk.program = s.smallest;
    if (shows_difference(&shrunk, preload, 10) && kernel_repeats(&shrunk))
        *e = shrunk;
    trim(e, &e->program);
}
