/*
 * What a preload costs where it has nothing to offer.
 *
 *   overhead calls           nanoseconds that write() adds to the bare system call, on a pipe
 *   overhead start PRELOAD   microseconds that loading PRELOAD adds to running /bin/true
 */
#include "common.h"

#include <spawn.h>
#include <sys/socket.h>

enum { SAMPLES = 401 };

static int ends[2];

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double time_calls(bool is_hooked)
{
    enum { CALLS = 2000 };
    /* The C library's second name for it, which no hook has. */
    extern ssize_t __write_nocancel(int, const void *, size_t);
    double start = seconds_now();
    for (int i = 0; i < CALLS; i++)
        CHECK(!(is_hooked ? write : __write_nocancel)(ends[1], "", 0));
    return (seconds_now() - start) / CALLS * 1e9;
}

static char *setting;

static double time_start(bool is_preloaded)
{
    pid_t child;
    int status;
    double start = seconds_now();
    CHECK(!posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, (char *[]){is_preloaded ? setting : NULL, NULL}));
    CHECK(waitpid(child, &status, 0) == child && !status);
    return (seconds_now() - start) * 1e6;
}

int main(int argc, char **argv)
{
    double added[SAMPLES], (*measure)(bool) = argc == 3 ? time_start : time_calls;
    /* With a socket open, as in any program that has a use for the preload. */
    CHECK(argc >= 2 && socket(AF_INET, SOCK_STREAM, 0) >= 0 && !pipe(ends));
    CHECK(argc < 3 || asprintf(&setting, "LD_PRELOAD=%s", argv[2]) > 0);
    pin(0);
    for (int i = 0; i < SAMPLES; i++)
        added[i] = measure(true) - measure(false);
    qsort(added, SAMPLES, sizeof *added, ascending);
    printf("added %.2f\n", added[SAMPLES / 2]);
    return 0;
}
