/*
 * Usage: PROGRAM MODE ADDRESS IPV4_ADDRESS [CASE...]
 *
 * The mode says which cases run, and what the runner checks about the path of their bytes:
 *   tcp                  Nothing is checked.
 *   late-lane            Like "tcp", for the preload with default settings. Extra cases check that lanes start.
 *   shm-lane, rdma-lane  The kernel's counters must show that each pair is on a lane before the case uses it.
 *   rdma, sdp            The device's and the kernel's counters must show that each case used RDMA and no TCP.
 *   mixed                Like "rdma", for the preload without --strict. Extra cases fall back to TCP.
 *
 * Each case has a process of its own. On loopback the cases run side by side, each in a network namespace of its
 * own, so that no case sees another's ports, names or counters. They run in turn on any other address, over RDMA,
 * and where no namespace can be had. TEST_JOBS says how many run at once.
 */
#include "harness.h"

#include <linux/capability.h>
#include <net/if.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

/* Most cases sleep most of the time, so many fit on one CPU. */
enum { JOBS_PER_CPU = 8, MOST_JOBS = 64, CASE_LIMIT_S = 90, NOBODY = 65534 };

static struct test_case {
    const char *name;
    void (*run)(void);
    int flags;
    bool is_named;
    /* While the case runs: its process, the file that holds its output, and the clock and counters at its start. */
    pid_t pid;
    int output;
    double start_ms;
    long rdma_messages, tcp_connects;
} cases[1000];
static int case_count;
static bool is_mixed, has_late_lanes, uses_namespaces;

void add_case(const char *name, void (*run)(void), int flags)
{
    CHECK(case_count < (int)(sizeof cases / sizeof *cases));
    cases[case_count++] = (struct test_case){.name = name, .run = run, .flags = flags};
}

static long tcp_connects(void)
{
    return number_in("/proc/net/snmp", "Tcp: %*d %*d %*d %*d %ld");
}

static bool write_file(const char *path, const char *format, int id)
{
    FILE *file = fopen(path, "w");
    return file && (fprintf(file, format, id, id) > 0) & !fclose(file);
}

/* Moves this process into a new network namespace whose loopback device is up. An ordinary user needs a user
 * namespace for that, and then gives up the capabilities that came with it. */
static bool enter_namespace(void)
{
    int user = geteuid(), group = getegid();
    if (unshare(user ? CLONE_NEWUSER | CLONE_NEWNET : CLONE_NEWNET))
        return false;
    if (user && !(write_file("/proc/self/setgroups", "deny", 0) && write_file("/proc/self/uid_map", "%d %d 1", user) &&
                  write_file("/proc/self/gid_map", "%d %d 1", group)))
        return false;
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    int fd = syscall(SYS_socket, AF_UNIX, SOCK_DGRAM, 0);
    if (ioctl(fd, SIOCSIFFLAGS, &loopback) || syscall(SYS_close, fd))
        return false;
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[2] = {0};
    return !user || !syscall(SYS_capset, &header, none);
}

static bool is_loopback(address a)
{
    return a.any.sa_family == AF_INET ? ntohl(a.v4.sin_addr.s_addr) >> 24 == 127 : IN6_IS_ADDR_LOOPBACK(&a.v6.sin6_addr);
}

static bool can_use_namespaces(void)
{
    int status;
    /* In a user namespace, the user "nobody" also stands for every unmapped user, so rsock gives it no lane there. */
    if (geteuid() == NOBODY || on_rdma || on_rdma_lane || !is_loopback(host) || !is_loopback(host_v4))
        return false;
    pid_t child = fork();
    if (!child)
        _exit(!enter_namespace());
    return waitpid(child, &status, 0) == child && !status;
}

static void start(struct test_case *test)
{
    test->rdma_messages = on_rdma ? rdma_messages() : 0;
    test->tcp_connects = on_rdma ? tcp_connects() : 0;
    test->start_ms = now_ms();
    CHECK((test->output = memfd_create("output", MFD_CLOEXEC)) >= 0);
    OK(syscall(SYS_fcntl, test->output, F_SETFL, O_APPEND));
    CHECK((test->pid = fork()) >= 0);
    if (test->pid)
        return;
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    CHECK(dup2(test->output, STDOUT_FILENO) >= 0 && dup2(test->output, STDERR_FILENO) >= 0);
    for (struct test_case *other = cases; other <= test; other++)
        if (other->pid || other == test)
            OK(syscall(SYS_close, other->output));
    CHECK(!uses_namespaces || enter_namespace());
    forget_patterns();
    alarm(scaled(CASE_LIMIT_S));
    test->run();
    exit(0);
}

/* Returns what is wrong with a case that has ended with this status, or NULL. */
static const char *problem_of(const struct test_case *test, int status)
{
    if (status)
        return WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "failed";
    if (on_rdma && !(test->flags & NO_DATA) && rdma_messages() <= test->rdma_messages)
        return "sent nothing over RDMA";
    if (on_rdma && !is_iwarp() && !(test->flags & HAS_ORACLE) && (tcp_connects() > test->tcp_connects) != !!(test->flags & USES_TCP))
        return test->flags & USES_TCP ? "made no TCP connection" : "fell back to TCP";
    return NULL;
}

/* Waits for any case to end, prints its output in one piece, and returns whether it passed. */
static bool finish_one(void)
{
    int status;
    char text[4096];
    pid_t pid = wait(&status);
    struct test_case *test = cases;
    CHECK(pid > 0);
    while (test->pid != pid)
        CHECK(++test < cases + case_count);
    kill(-pid, SIGKILL);
    test->pid = 0;
    for (ssize_t at = 0, len; (len = pread(test->output, text, sizeof text, at)) > 0; at += len)
        fwrite(text, 1, len, stdout);
    OK(syscall(SYS_close, test->output));
    const char *problem = problem_of(test, status);
    if (now_ms() - test->start_ms > 5000)
        printf("%s took %.0f s\n", test->name, (now_ms() - test->start_ms) / 1000);
    if (problem)
        printf("FAIL %s: %s\n", test->name, problem);
    fflush(stdout);
    return !problem;
}

/* Returns the flags of the cases that do not apply to this mode. */
static int excluded_flags(void)
{
    int excluded = on_rdma ? ANCHORED | (is_mixed ? 0 : USES_TCP) : RDMA_ONLY;
    excluded |= on_sdp ? RSOCKET_ONLY : SDP_ONLY | (on_rdma ? NEEDS_URGENT : 0);
#ifndef USE_RSOCKETS
    excluded |= on_rdma && !getenv("RSOCK_CONFIG") ? UDP : 0;
#endif
    excluded |= on_lane ? USES_TCP : LANE_ONLY;
    excluded |= on_rdma_lane ? SHM_ONLY : 0;
    excluded |= on_rdma_lane || geteuid() ? SHM_AS_ROOT : 0;
    excluded |= has_late_lanes ? 0 : LATE_LANE_ONLY;
    return excluded;
}

static _Noreturn void refuse(const char *what, const char *word)
{
    fprintf(stderr, "%s: there is no %s \"%s\"\n", program_invocation_short_name, what, word);
    exit(2);
}

static void set_mode(const char *mode)
{
    is_mixed = !strcmp(mode, "mixed");
    has_late_lanes = !strcmp(mode, "late-lane");
    on_sdp = !strcmp(mode, "sdp");
    on_rdma = is_mixed || on_sdp || !strcmp(mode, "rdma");
    on_rdma_lane = !strcmp(mode, "rdma-lane");
    on_lane = on_rdma_lane || !strcmp(mode, "shm-lane");
    if (!on_rdma && !on_lane && !has_late_lanes && strcmp(mode, "tcp"))
        refuse("mode", mode);
}

static void choose(const char *name)
{
    bool is_known = false;
    for (struct test_case *test = cases; test < cases + case_count; test++)
        if (!strcmp(name, test->name))
            is_known = test->is_named = true;
    if (!is_known)
        refuse("case", name);
}

static int job_limit(void)
{
    const char *text = getenv("TEST_JOBS");
    long jobs = text ? atol(text) : JOBS_PER_CPU * sysconf(_SC_NPROCESSORS_ONLN);
    if (jobs < 1)
        refuse("number of jobs", text);
    return !uses_namespaces ? 1 : jobs < MOST_JOBS ? jobs : MOST_JOBS;
}

int main(int argc, char **argv)
{
    if (argc < 4) {
        fprintf(stderr, "usage: %s tcp|late-lane|shm-lane|rdma-lane|rdma|sdp|mixed ADDRESS IPV4_ADDRESS [CASE...]\n", argv[0]);
        return 2;
    }
    set_mode(argv[1]);
    host = parse_address(argv[2]);
    host_v4 = parse_address(argv[3]);
    for (int word = 4; word < argc; word++)
        choose(argv[word]);
    setvbuf(stdout, NULL, _IOLBF, 0);
    uses_namespaces = can_use_namespaces();
    int jobs = job_limit(), started = 0, ended = 0, passed = 0;
    for (struct test_case *test = cases; test < cases + case_count; test++) {
        if ((argc > 4 && !test->is_named) || test->flags & excluded_flags())
            continue;
        if (started - ended == jobs)
            passed += finish_one(), ended++;
        start(test);
        started++;
    }
    for (; ended < started; ended++)
        passed += finish_one();
    printf("%d passed, %d failed\n", passed, ended - passed);
    return passed < ended || !passed;
}
