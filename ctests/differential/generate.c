/*
 * Makes a program from a seed. The generator keeps a rough picture of who holds what, so that most steps make
 * sense. It need not be exact: admit.c skips a step that cannot be carried out.
 */
#include "program.h"

typedef struct {
    program *program;
    uint64_t random_state;
    const char *excluded;
    bool uses[GROUPS + 1], has_large_sizes;
    bool is_alive[PROCESSES], holds[PROCESSES][SLOTS];
    int processes, connections, unread[ENDS];
} generator;

/* Returns a number from 0 to limit - 1, by SplitMix64. */
static int below(generator *g, int limit)
{
    uint64_t z = g->random_state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (z ^ z >> 31) % limit;
}

static bool one_in(generator *g, int odds)
{
    return below(g, odds) == 0;
}

static bool is_excluded(const generator *g, const operation *o)
{
    size_t length = strlen(o->name);
    for (const char *at = g->excluded; (at = strstr(at, o->name)); at++)
        if ((at == g->excluded || at[-1] == ',') && (at[length] == ',' || !at[length]))
            return true;
    return false;
}

/* Picks by weight among the program's operations that have all of some traits. */
static const operation *pick_operation(generator *g, int traits)
{
    const operation *picked = operation_named("poll_one"), *o;
    for (int i = 0, total = 0; (o = operation_at(i)); i++)
        if (g->uses[o->group] && o->weight && (o->traits & traits) == traits && below(g, total += o->weight) < o->weight)
            picked = o;
    return picked;
}

static int pick_size(generator *g)
{
    if (!g->has_large_sizes || !one_in(g, 4))
        return one_in(g, 25) ? 0 : 1 + below(g, one_in(g, 2) ? 16 : 6000);
    if (one_in(g, 2))
        return below(g, LARGEST + 1);
    /* The sizes of buffers are powers of two, so the sizes around those find mistakes at their edges. */
    int size = 4096 << below(g, 9);
    size += below(g, 3) - 1;
    return MIN(size, LARGEST);
}

static int pick_process(generator *g)
{
    int picked = 0;
    for (int process = 0, seen = 0; process < PROCESSES; process++)
        if (g->is_alive[process] && one_in(g, ++seen))
            picked = process;
    return picked;
}

enum { ANY = -1 };

/* Makes a step with random arguments, on a descriptor of the given end and process if there is one. */
static step make_step(generator *g, const operation *o, int process, int end)
{
    step s = {.operation = o};
    s.process = process == ANY ? pick_process(g) : process;
    s.slot = end == ANY ? 0 : FIRST_SLOT(end);
    for (int holder = 0, seen = 0; holder < PROCESSES; holder++) {
        for (int slot = 0; slot < SLOTS; slot++) {
            bool fits = (process == ANY || holder == process) && (end == ANY || END_OF(slot) == end);
            if (fits && g->is_alive[holder] && g->holds[holder][slot] && one_in(g, ++seen)) {
                s.process = holder;
                s.slot = slot;
            }
        }
    }
    s.other = is(&s, "fork") ? MIN(g->processes, PROCESSES - 1) : pick_process(g);
    s.size = pick_size(g);
    if (has(&s, READS) && g->unread[END_OF(s.slot)] > 0 && one_in(g, 3))
        s.size = MIN(g->unread[END_OF(s.slot)], LARGEST);
    s.choice = below(g, MAX(choice_count(o), 1));
    return s;
}

static void append(generator *g, step s)
{
    int end = END_OF(s.slot);
    if (g->program->count == MOST_STEPS || is_excluded(g, s.operation))
        return;
    g->program->steps[g->program->count++] = s;
    if (has(&s, WRITES))
        g->unread[PEER(end)] += s.size;
    if (has(&s, READS))
        g->unread[end] -= MIN(s.size, g->unread[end]);
    if (has(&s, CLOSES))
        g->holds[s.process][s.slot] = false;
    if (has(&s, DUPLICATES))
        g->holds[s.process][TWIN(s.slot)] = true;
    if (has(&s, ENDS_PROCESS))
        g->is_alive[s.process] = false;
    if (is(&s, "pass"))
        g->holds[s.other][g->holds[s.other][s.slot] ? TWIN(s.slot) : s.slot] = true;
    if (is(&s, "connect"))
        g->holds[s.process][s.slot] = g->holds[s.other][FIRST_SLOT(PEER(end))] = true;
    if (is(&s, "fork") && g->processes < PROCESSES) {
        memmove(g->holds[s.other], g->holds[s.process], sizeof g->holds[0]);
        g->is_alive[g->processes++] = true;
    }
}

/* Appends a named operation. A NULL argument is chosen at random. */
static void add(generator *g, const char *name, int process, int end, const char *argument)
{
    step s = make_step(g, operation_named(name), process, end);
    if (argument)
        s.choice = choice_named(s.operation, argument);
    append(g, s);
}

static void add_full_read(generator *g, int process, int end)
{
    step s = make_step(g, operation_named("recv"), process, end);
    s.size = MIN(g->unread[end] + 1, LARGEST);
    s.choice = choice_named(s.operation, "MSG_DONTWAIT");
    append(g, s);
}

/* Most steps are skipped on a congested connection, so it meets a few upsets and is then drained. */
static void add_congestion(generator *g, step write)
{
    int end = END_OF(write.slot);
    if (g->unread[end])
        add_full_read(g, ANY, end);
    append(g, write);
    for (int tries = 0; tries < 6; tries++) {
        const operation *upset = pick_operation(g, 0);
        if (!(upset->traits & (WRITES | READS | OBSERVES)))
            append(g, make_step(g, upset, ANY, one_in(g, 2) ? end : PEER(end)));
    }
    add(g, "glance", ANY, PEER(end), NULL);
    add(g, "drain", ANY, PEER(end), NULL);
    g->unread[PEER(end)] = 0;
}

static void add_step(generator *g, step s)
{
    bool is_too_much = has(&s, CONGESTS) || g->unread[PEER(END_OF(s.slot))] + s.size > SMALL_WINDOW;
    if (g->program->has_small_buffers && has(&s, WRITES) && is_too_much)
        add_congestion(g, s);
    else
        append(g, s);
}

static void add_write(generator *g, int end)
{
    add_step(g, make_step(g, pick_operation(g, WRITES), ANY, end));
}

static void add_connection(generator *g)
{
    step s = make_step(g, operation_named("connect"), pick_process(g), 2 * g->connections++);
    for (int tries = 0; tries < 3 && s.other == s.process; tries++)
        s.other = pick_process(g);
    s.choice = choice_named(s.operation, one_in(g, g->program->upgrades_at_once ? 2 : 8) ? "cold" : "warm");
    append(g, s);
    for (int end = END_OF(s.slot); end < 2 * g->connections && g->uses[EPOLL]; end++)
        if (!one_in(g, 4))
            add(g, "epoll_add", ANY, end, one_in(g, 3) ? "EPOLLIN" : NULL);
}

/* A process finds nothing ready, its peers write in a random order, and it asks epoll again. */
static void add_arrivals(generator *g)
{
    int process = pick_process(g), first = below(g, ENDS), stride = one_in(g, 2) ? 1 : ENDS - 1;
    for (int end = 0; end < ENDS; end++)
        if (g->holds[process][FIRST_SLOT(end)] && g->unread[end])
            add_full_read(g, process, end);
    add(g, "epoll_wait", process, ANY, "now");
    for (int i = 0, end = first; i < ENDS; i++, end = (end + stride) % ENDS)
        if (g->holds[process][FIRST_SLOT(end)])
            add(g, "write", ANY, PEER(end), NULL);
    add(g, "epoll_wait", process, ANY, "now");
}

static void add_random_step(generator *g)
{
    step s = make_step(g, pick_operation(g, 0), ANY, ANY);
    int end = END_OF(s.slot);
    bool is_upset = !has(&s, WRITES | READS | OBSERVES);
    /* Most faults need bytes that are unread when something else happens. */
    if ((is_upset || has(&s, READS)) && one_in(g, 2))
        add_write(g, is_upset && one_in(g, 2) ? end : PEER(end));
    add_step(g, s);
    if (is_upset && g->unread[PEER(end)] && one_in(g, 2))
        add(g, "glance", ANY, PEER(end), NULL);
    /* A process that blocks takes no more steps, so something should soon wake it. */
    if (has(&s, MAY_BLOCK) && one_in(g, 2))
        add_write(g, PEER(end));
    if (is(&s, "fork") && one_in(g, 2))
        add(g, "close", one_in(g, 2) ? s.process : s.other, end, "close");
}

void generate(uint64_t seed, const char *excluded, program *p)
{
    generator g = {.program = p, .random_state = seed, .excluded = excluded, .is_alive = {true, true}, .processes = 2};
    *p = (program){.upgrades_at_once = one_in(&g, 2)};
    for (int group = 0; group < GROUPS; group++)
        g.uses[group] = group == BASIC || one_in(&g, 3);
    p->has_small_buffers = g.uses[CONGESTION];
    g.has_large_sizes = one_in(&g, 3);
    for (int count = 1 + below(&g, CONNECTIONS); count > 0; count--)
        add_connection(&g);
    for (int count = 5 + below(&g, 40); count > 0; count--) {
        if (g.connections < CONNECTIONS && one_in(&g, 30))
            add_connection(&g);
        else if (g.uses[EPOLL] && one_in(&g, 20))
            add_arrivals(&g);
        else
            add_random_step(&g);
    }
    /* At the end every stream is read, so that lost bytes and wrong endings show. */
    for (int end = 0; end < 2 * g.connections; end++) {
        add(&g, "poll_one", ANY, end, NULL);
        add_full_read(&g, ANY, end);
        add_full_read(&g, ANY, end);
    }
}
