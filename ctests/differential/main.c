/*
 * A differential tester. From each seed it generates a program of several processes and connections, runs it on
 * kernel TCP and again under rsock, and compares the two runs.
 * generate.c, run.c, compare.c and shrink.c are the four stages; worker.h says what runs inside the program.
 */
#include "rules.h"

#include <getopt.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static const char usage[] =
    "usage: differential [OPTION...] PRELOAD\n"
    "  --first SEED      the first seed (0)\n"
    "  --count N         how many seeds to run (300, or no limit with --seconds)\n"
    "  --seconds N       start no seed after this long\n"
    "  --jobs N          how many programs run side by side (1)\n"
    "  --keep-going      go on after a difference, and print one program for each kind\n"
    "  --without A,B     generate none of these operations\n"
    "  --patience N      the seconds after which a call has hung (10)\n"
    "  --replay PROGRAM  run this program, in place of generated ones, --count times (1)\n"
    "  --verbose         print every program as it ran\n"
    "PRELOAD is the path of librsock_preload.so, or 'none' to test the tester by comparing Linux with itself.\n"
    "The status is 1 if there is a difference or no lane was used, and 2 if the tester could not run.\n";

static struct {
    long first, count, seconds, jobs;
    bool keeps_going, is_verbose;
    const char *excluded, *replay, *preload;
} options = {.count = -1, .jobs = 1, .excluded = ""};

/* A difference that has been printed: how it differed, and the operations of its shrunk program. */
typedef struct {
    char difference[128];
    unsigned __int128 operations;
} finding;
enum { MOST_FINDINGS = 1000 };

/* The jobs share these. Writes are counted apart for the default settings and for RSOCK_UPGRADE_AFTER=0. */
static struct {
    _Atomic long taken, programs, steps, slow_steps, differing, unrepeated_by_linux, seen_once, rule_uses[MOST_RULES];
    struct { _Atomic long writes, lane_writes, bytes, lane_bytes; } by_settings[2];
    _Atomic int finding_count;
    finding findings[MOST_FINDINGS];
} *totals;

static void count_run(const experiment *e)
{
    totals->programs++;
    for (int i = 0; i < e->subject.count; i++) {
        const observation *seen = &e->subject.steps[i];
        __auto_type counts = &totals->by_settings[e->program.upgrades_at_once];
        totals->steps += seen->outcome.status != SKIPPED;
        totals->slow_steps += seen->seconds >= SLOW_SECONDS;
        counts->writes += seen->bytes_written > 0;
        counts->lane_writes += seen->took_lane;
        counts->bytes += seen->bytes_written;
        counts->lane_bytes += seen->bytes_on_lane;
    }
    for (int rule = 0; rule < MOST_RULES; rule++)
        totals->rule_uses[rule] += rule_uses[rule];
}

/* Standard output is fully buffered, so that the reports of two jobs do not mix. */
static void report(const experiment *e, long seed, const char *verdict)
{
    char difference[128] = "";
    if (e->subject.differs)
        describe_difference(&e->reference, &e->subject, difference, sizeof difference);
    printf("%s %ld %s%s\n", options.replay ? "run" : "seed", seed, verdict, difference);
    print_trace(stdout, &e->reference, &e->subject);
    printf("  replay: %s %s --replay '", program_invocation_name, options.preload ?: "none");
    print_program(stdout, &e->program);
    printf("'\n\n");
    fflush(stdout);
}

static finding finding_of(const experiment *e)
{
    finding f = {0};
    describe_difference(&e->reference, &e->subject, f.difference, sizeof f.difference);
    for (int i = 0; i < e->subject.count; i++) {
        const step *s = &e->subject.steps[i].step;
        bool is_common = is(s, "write") || is(s, "read") || is(s, "connect");
        for (int index = 0; operation_at(index) && !is_common && e->reference.steps[i].outcome.status != SKIPPED; index++)
            f.operations |= (unsigned __int128)(operation_at(index) == s->operation) << index;
    }
    return f;
}

/* A program that differs in the same way as a printed one, and has all its operations, probably has the same fault. */
static bool is_known(const experiment *e)
{
    finding f = finding_of(e);
    for (int i = 0; i < MIN(totals->finding_count, MOST_FINDINGS); i++)
        if (!strcmp(totals->findings[i].difference, f.difference) && !(totals->findings[i].operations & ~f.operations))
            return true;
    return false;
}

/*
 * A difference counts if Linux repeats its own run, and rsock differs a second time. The run under rsock uses the
 * kernel too, so a difference that never comes back may be the kernel's own; it is printed, but fails nothing.
 */
static void investigate(experiment *e, long seed)
{
    static experiment again;
    if (is_known(e)) {
        totals->differing++;
        return;
    }
    if (!kernel_repeats(e)) {
        totals->unrepeated_by_linux++;
        if (options.is_verbose || !options.preload)
            report(e, seed, "is set aside, since Linux does not repeat it: ");
        return;
    }
    again.program = e->program;
    again.program.count = e->program.count = e->subject.count;
    if (!shows_difference(&again, options.preload, 30) || !kernel_repeats(&again)) {
        totals->seen_once++;
        report(e, seed, "differed once, and not in 30 more runs: ");
        return;
    }
    totals->differing++;
    shrink(e, options.preload);
    if (is_known(e))
        return;
    totals->findings[totals->finding_count++ % MOST_FINDINGS] = finding_of(e);
    report(e, seed, "DIFFERS: ");
}

static void run_job(double start)
{
    static experiment e;
    REQUIRE(!prctl(PR_SET_PDEATHSIG, SIGKILL));
    enter_network();
    prepare_workers();
    while ((options.keeps_going || !totals->differing) && (!options.seconds || now() - start < options.seconds)) {
        long index = totals->taken++, seed = options.first + index;
        if (index >= options.count)
            break;
        if (options.replay)
            parse_program(options.replay, &e.program);
        else
            generate(seed, options.excluded, &e.program);
        memset(rule_uses, 0, sizeof rule_uses);
        bool differs = shows_difference(&e, options.preload, 1);
        count_run(&e);
        if (differs && options.replay) {
            totals->differing++;
            report(&e, seed, "DIFFERS: ");
        } else if (differs) {
            investigate(&e, seed);
        } else if (options.is_verbose || (options.replay && index == 0)) {
            report(&e, seed, "agrees");
        }
    }
}

/* Prints the totals, and says whether the test has passed. */
static bool summarize(double seconds)
{
    bool has_passed = !totals->differing;
    printf("%ld programs, %ld steps (%ld slow), %.1f s\n", totals->programs, totals->steps, totals->slow_steps, seconds);
    printf("%ld differ, %ld differed only once, %ld set aside since Linux did not repeat them\n",
           totals->differing, totals->seen_once, totals->unrepeated_by_linux);
    for (int at_once = 0; at_once < 2 && options.preload; at_once++) {
        __auto_type counts = &totals->by_settings[at_once];
        if (!counts->writes)
            continue;
        printf("%s: %.0f%% of %ld writes and %.0f%% of %ld bytes took a lane\n", at_once ? "RSOCK_UPGRADE_AFTER=0" : "default settings",
               100.0 * counts->lane_writes / counts->writes, counts->writes, 100.0 * counts->lane_bytes / counts->bytes, counts->bytes);
        has_passed &= counts->lane_writes > 0 || options.replay;
    }
    has_passed &= totals->by_settings[0].writes + totals->by_settings[1].writes > 0 || options.replay;
    for (int rule = 0; rules[rule].name; rule++)
        printf("accepted by %s: %ld\n", rules[rule].name, totals->rule_uses[rule]);
    puts(has_passed ? "passed" : totals->differing ? "FAILED" : "FAILED: no write took a lane");
    return has_passed;
}

static long number(const char *text, long least)
{
    char *end;
    long value = strtol(text, &end, 10);
    if (end == text || *end || value < least)
        error(2, 0, "'%s' is not a number of %ld or more", text, least);
    return value;
}

static void parse_options(int argc, char **argv)
{
    static const struct option known[] = {
        {"first", 1, NULL, 'f'}, {"count", 1, NULL, 'c'}, {"seconds", 1, NULL, 's'}, {"jobs", 1, NULL, 'j'},
        {"keep-going", 0, NULL, 'k'}, {"without", 1, NULL, 'w'}, {"patience", 1, NULL, 'p'}, {"replay", 1, NULL, 'r'},
        {"verbose", 0, NULL, 'v'}, {0}};
    int letter;
    while ((letter = getopt_long(argc, argv, "", known, NULL)) != -1 && letter != '?') {
        switch (letter) {
        case 'f': options.first = number(optarg, 0); break;
        case 'c': options.count = number(optarg, 1); break;
        case 's': options.seconds = number(optarg, 1); break;
        case 'j': options.jobs = number(optarg, 1); break;
        case 'k': options.keeps_going = true; break;
        case 'w': options.excluded = optarg; break;
        case 'p': patience = number(optarg, 1); break;
        case 'r': options.replay = optarg; break;
        case 'v': options.is_verbose = true; break;
        }
    }
    if (letter == '?' || optind != argc - 1) {
        fputs(usage, stderr);
        exit(2);
    }
    if (strcmp(argv[optind], "none") && !(options.preload = realpath(argv[optind], NULL)))
        error(2, errno, "%s", argv[optind]);
    if (options.count < 0)
        options.count = options.seconds ? LONG_MAX : options.replay ? 1 : 300;
    /* A misspelt name ends the tester here. */
    for (char *name = strtok(strdupa(options.excluded), ","); name; name = strtok(NULL, ","))
        operation_named(name);
}

int main(int argc, char **argv)
{
    static char output[1 << 16];
    if (argc == 3 && !strcmp(argv[1], "--worker"))
        worker_main(atoi(argv[2]));
    parse_options(argc, argv);
    setvbuf(stdout, output, _IOFBF, sizeof output);
    totals = mmap(NULL, sizeof *totals, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(totals != MAP_FAILED);
    double start = now();
    for (int job = 0; job < options.jobs; job++) {
        pid_t child = fork();
        REQUIRE(child >= 0);
        if (child == 0) {
            run_job(start);
            return 0;
        }
    }
    for (int status; wait(&status) > 0;)
        if (status != 0)
            error(2, 0, "a job ended with wait status %#x", status);
    return !summarize(now() - start);
}
