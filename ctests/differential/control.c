#include "control.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

double patience = 10;

static struct {
    pid_t pid;
    int channel, pidfd, stat_fd, syscall_fd;
    bool is_alive;
} workers[PROCESSES];

/* The conductor's copies of the descriptors that workers inherit, by their numbers in a worker. */
static int inherited[FIRST_FREE_FD];

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

bool pause_within(double start, double limit)
{
    double waited = now() - start;
    usleep(MIN(20 + waited * 1e5, 5000));
    return waited < limit;
}

/* Moves a descriptor above the numbers that it might be copied to in a worker. */
static int move_up(int fd)
{
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, FIRST_FREE_FD);
    REQUIRE(moved >= 0 && !close(fd));
    return moved;
}

static void *make_file(int number, size_t size)
{
    int fd = inherited[number] = move_up(memfd_create("differential", 0));
    REQUIRE(!ftruncate(fd, size));
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    REQUIRE(memory != MAP_FAILED);
    return memory;
}

void prepare_workers(void)
{
    /* A forked worker whose parent dies becomes the conductor's child, so that none is left behind. */
    REQUIRE(!prctl(PR_SET_CHILD_SUBREAPER, 1) && !setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    shared = make_file(SHARED_FD, sizeof *shared);
    inherited[SCRATCH_FD] = move_up(memfd_create("differential", 0));
    unsigned char *bytes = make_file(PATTERN_FD, PATTERN_SIZE);
    for (int i = 0; i < PATTERN_SIZE; i++)
        bytes[i] = i < PATTERN_PERIOD ? random() : bytes[i - PATTERN_PERIOD];
}

static void make_pair(int *one, int *other)
{
    int pair[2];
    REQUIRE(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair));
    *one = move_up(pair[0]);
    *other = move_up(pair[1]);
}

static void spawn_worker(int process)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int fd = SHARED_FD; fd < FIRST_FREE_FD; fd++)
        posix_spawn_file_actions_adddup2(&actions, inherited[fd], fd);
    posix_spawn_file_actions_addclosefrom_np(&actions, FIRST_FREE_FD);
    char *arguments[] = {"differential", "--worker", (char[]){'0' + process, 0}, NULL};
    REQUIRE(!(errno = posix_spawn(NULL, "/proc/self/exe", &actions, NULL, arguments, environ)));
    posix_spawn_file_actions_destroy(&actions);
}

void start_workers(const char *preload, bool upgrades_at_once)
{
    memset(shared, 0, sizeof *shared);
    make_pair(&inherited[PASS_IN_FD], &inherited[PASS_OUT_FD]);
    for (int process = 0; process < PROCESSES; process++) {
        memset(shared->processes[process].fds, -1, sizeof shared->processes[process].fds);
        shared->processes[process].epoll_fd = -1;
        make_pair(&workers[process].channel, &inherited[FIRST_CHANNEL_FD + process]);
    }
    REQUIRE(!(preload ? setenv("LD_PRELOAD", preload, true) : unsetenv("LD_PRELOAD")));
    REQUIRE(!(upgrades_at_once ? setenv("RSOCK_UPGRADE_AFTER", "0", true) : unsetenv("RSOCK_UPGRADE_AFTER")));
    spawn_worker(0);
    spawn_worker(1);
    if (adopt_worker(0).status != RETURNED || adopt_worker(1).status != RETURNED)
        error(2, 0, "a worker did not start");
}

outcome adopt_worker(int process)
{
    /* A process that is slow to start says nothing of its sockets, so this wait is not cut short with the others. */
    result first;
    if (poll(&(struct pollfd){workers[process].channel, POLLIN, 0}, 1, MAX(patience, 10) * 1000) != 1)
        return (outcome){.status = HUNG};
    REQUIRE(read(workers[process].channel, &first, sizeof first) == sizeof first);
    char path[64];
    snprintf(path, sizeof path, "/proc/%ld/task/%ld/stat", first.value, first.value);
    workers[process].pid = first.value;
    workers[process].is_alive = true;
    REQUIRE((workers[process].pidfd = syscall(SYS_pidfd_open, first.value, 0)) >= 0);
    REQUIRE((workers[process].stat_fd = open(path, O_RDONLY | O_CLOEXEC)) >= 0);
    strcpy(strrchr(path, '/'), "/syscall");
    workers[process].syscall_fd = open(path, O_RDONLY | O_CLOEXEC);
    return (outcome){.status = RETURNED};
}

/* Kills the children that a hung call has left, such as a helper or a forked worker that never replied. */
static void kill_orphans(void)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%d/children", getpid());
    FILE *children = fopen(path, "re");
    for (pid_t child; children && fscanf(children, "%d", &child) == 1;)
        kill(child, SIGKILL);
    if (children)
        fclose(children);
}

void stop_workers(void)
{
    for (int process = 0; process < PROCESSES; process++) {
        if (has_started(process)) {
            syscall(SYS_pidfd_send_signal, workers[process].pidfd, SIGKILL, NULL, 0);
            close(workers[process].pidfd);
            close(workers[process].stat_fd);
            close(workers[process].syscall_fd);
        }
        close(workers[process].channel);
    }
    memset(workers, 0, sizeof workers);
    for (int fd = PASS_IN_FD; fd < FIRST_FREE_FD; fd++)
        close(inherited[fd]);
    while (wait(NULL) > 0)
        kill_orphans();
}

bool has_started(int process)
{
    return workers[process].pid != 0;
}

bool is_alive(int process)
{
    return workers[process].is_alive;
}

void send_command(int process, const char *name, int slot, int other, int size, long argument)
{
    command c = {.slot = slot, .other = other, .size = size, .argument = argument};
    snprintf(c.operation, sizeof c.operation, "%s", name);
    shared->processes[process].call_times_out = false;
    REQUIRE(write(workers[process].channel, &c, sizeof c) == sizeof c);
}

/* Returns the main thread's line in /proc from its state letter on. The line's last field is the wait status. */
static const char *read_stat(int process)
{
    static char line[1024];
    long length = pread(workers[process].stat_fd, line, sizeof line - 1, 0);
    REQUIRE(length > 0);
    line[length] = 0;
    return strrchr(line, ')') + 2;
}

/*
 * Says whether the process sleeps in its call. While rsock returns a socket to TCP ahead of a call, it naps in a ppoll
 * of no descriptors, or waits for a lock, whose futex is private. A signal at that time is one that came before the call.
 */
static bool is_asleep_in_call(int process)
{
    char line[256] = "";
    long number, count;
    if (*read_stat(process) != 'S')
        return false;
    if (pread(workers[process].syscall_fd, line, sizeof line - 1, 0) <= 0)
        return true;
    return sscanf(line, "%ld %*x %lx", &number, &count) == 2 && (number != SYS_futex || count == FUTEX_WAIT) &&
           (number != SYS_ppoll || count > 0);
}

/* Waits a little for a reply or for the process's death, and says whether either has come. */
static bool has_ended(int process, long microseconds, outcome *o)
{
    struct pollfd entries[] = {{workers[process].channel, POLLIN, 0}, {workers[process].pidfd, POLLIN, 0}};
    if (ppoll(entries, COUNT(entries), &(struct timespec){0, microseconds * 1000}, NULL) <= 0)
        return false;
    if (entries[0].revents) {
        o->status = RETURNED;
        REQUIRE(read(workers[process].channel, &o->result, sizeof o->result) == sizeof o->result);
    } else {
        *o = (outcome){DIED, {.value = atoi(strrchr(read_stat(process), ' ')) & ~WCOREFLAG}};
        o->result.error = shared->processes[process].error_at_exit;
        shared->processes[process].error_at_exit = 0;
        workers[process].is_alive = false;
        memset(shared->processes[process].fds, -1, sizeof shared->processes[process].fds);
    }
    return true;
}

outcome await_outcome(int process, bool may_block)
{
    outcome o = {.status = HUNG};
    for (double start = now(); now() - start < patience;) {
        /* A worker also sleeps once it has replied, so its state has to be read before its channel. */
        bool is_blocked = may_block && is_asleep_in_call(process) && !shared->processes[process].call_times_out;
        if (has_ended(process, is_blocked ? 0 : may_block ? 100 : 50000, &o))
            break;
        if (is_blocked)
            return (outcome){.status = BLOCKED};
    }
    return o;
}

void await_sleep(int process)
{
    for (double start = now(); !strchr("SZ", *read_stat(process)) && pause_within(start, patience);)
        continue;
}

/* The signal goes to the main thread's own queue, as one from pthread_sigqueue does. */
void queue_signal(int process, int number, int value)
{
    siginfo_t info = {.si_signo = number, .si_code = SI_QUEUE};
    info.si_int = value;
    syscall(SYS_rt_tgsigqueueinfo, workers[process].pid, workers[process].pid, number, &info);
}

outcome kill_worker(int process)
{
    REQUIRE(!syscall(SYS_pidfd_send_signal, workers[process].pidfd, SIGKILL, NULL, 0));
    return await_outcome(process, false);
}
