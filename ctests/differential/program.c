/* Finds operations by name, and turns programs into text and back. */
#include "worker.h"

/* These involve several processes, or act on a process from outside, so run.c carries them out. */
static const operation conducted_operations[] = {
    {"connect", BASIC, 0, WITH_OTHER | NEEDS_FILES, NULL, CHOICES({"warm", true}, {"cold", false})},
    {"warm_up", BASIC, 3, ON_SOCKET, NULL, NULL},
    {"pass", PASSING, 4, ON_SOCKET | WITH_OTHER | NEEDS_FILES, NULL, NULL},
    {"kill", EXITS, 3, ENDS_PROCESS | CLOSES_MANY, NULL, NULL},
    {"sigqueue", SIGNALS, 8, OBSERVES, NULL, CHOICES({"interrupting", INTERRUPTING}, {"restarting", RESTARTING})},
    {0},
};

const operation *operation_at(int index)
{
    const operation *tables[] = {transfer_operations, readiness_operations, descriptor_operations, process_operations,
                                 conducted_operations};
    for (int table = 0; table < COUNT(tables); table++)
        for (const operation *o = tables[table]; o->name; o++)
            if (index-- == 0)
                return o;
    return NULL;
}

const operation *operation_named(const char *name)
{
    const operation *o;
    for (int i = 0; (o = operation_at(i)); i++)
        if (!strcmp(o->name, name))
            return o;
    error(2, 0, "there is no operation named '%s'", name);
    return NULL;
}

int choice_count(const operation *o)
{
    int count = 0;
    while (o->choices && o->choices[count].name)
        count++;
    return count;
}

int choice_named(const operation *o, const char *name)
{
    for (int i = 0; i < choice_count(o); i++)
        if (!strcmp(o->choices[i].name, name))
            return i;
    error(2, 0, "%s does not take '%s'", o->name, name);
    return 0;
}

const char *slot_name(int slot)
{
    static const char *const names[SLOTS] = {"c0", "c0+", "s0", "s0+", "c1", "c1+", "s1", "s1+", "c2", "c2+", "s2", "s2+"};
    return names[slot];
}

static bool names_slot(const step *s)
{
    return has(s, ON_SOCKET) || is(s, "connect");
}

int print_step(FILE *out, const step *s)
{
    int width = fprintf(out, "p%d %s", s->process, s->operation->name);
    if (names_slot(s))
        width += fprintf(out, " %s", slot_name(s->slot));
    if (has(s, WITH_OTHER))
        width += fprintf(out, " p%d", s->other);
    if (has(s, SIZED))
        width += fprintf(out, " %d", s->size);
    if (s->operation->choices)
        width += fprintf(out, " %s", s->operation->choices[s->choice].name);
    return width;
}

void print_program(FILE *out, const program *p)
{
    fputs(p->upgrades_at_once ? "at-once" : "defaults", out);
    fputs(p->has_small_buffers ? " small-buffers" : "", out);
    for (int i = 0; i < p->count; i++) {
        fputs("; ", out);
        print_step(out, &p->steps[i]);
    }
}

static const char *next_word(char **rest)
{
    return strtok_r(NULL, " \n", rest) ?: "";
}

static int parse_number(const char *word, const char *prefix, int limit)
{
    char *end = NULL;
    const char *digits = word + strlen(prefix);
    long number = strncmp(word, prefix, strlen(prefix)) ? -1 : strtol(digits, &end, 10);
    if (number < 0 || number >= limit || end == digits || *end)
        error(2, 0, "'%s' is not one of %s0 to %s%d", word, prefix, prefix, limit - 1);
    return number;
}

static int parse_slot(const char *word)
{
    for (int slot = 0; slot < SLOTS; slot++)
        if (!strcmp(word, slot_name(slot)))
            return slot;
    error(2, 0, "'%s' is not a socket, such as c0 or s1+", word);
    return 0;
}

static step parse_step(char *text)
{
    char *rest;
    step s = {.process = parse_number(strtok_r(text, " \n", &rest) ?: "", "p", PROCESSES)};
    s.operation = operation_named(next_word(&rest));
    if (names_slot(&s))
        s.slot = parse_slot(next_word(&rest));
    if (has(&s, WITH_OTHER))
        s.other = parse_number(next_word(&rest), "p", PROCESSES);
    if (has(&s, SIZED))
        s.size = parse_number(next_word(&rest), "", LARGEST + 1);
    if (s.operation->choices)
        s.choice = choice_named(s.operation, next_word(&rest));
    if (*next_word(&rest))
        error(2, 0, "%s has too many arguments", s.operation->name);
    return s;
}

void parse_program(const char *text, program *p)
{
    char *copy = strdup(text), *rest;
    char *buffers = strtok_r(copy, ";", &rest);
    const char *settings = strsep(&buffers, " ") ?: "";
    *p = (program){.upgrades_at_once = !strcmp(settings, "at-once"), .has_small_buffers = buffers};
    if ((!p->upgrades_at_once && strcmp(settings, "defaults")) || (buffers && strcmp(buffers, "small-buffers")))
        error(2, 0, "a program begins with 'defaults' or 'at-once', which 'small-buffers' may follow");
    for (char *part; (part = strtok_r(NULL, ";", &rest));) {
        if (p->count == MOST_STEPS)
            error(2, 0, "a program has at most %d steps", MOST_STEPS);
        p->steps[p->count++] = parse_step(part);
    }
    free(copy);
}
