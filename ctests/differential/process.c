/* The operations on a whole process: children, exec, exits, signal handling and limits. */
#include "worker.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

/* The child becomes the step's other process. Like any new worker, it replies with its pid. */
static long do_fork(call *c)
{
    shared->processes[c->other] = *self;
    pid_t child = fork();
    if (child != 0)
        return MIN(child, 0);
    become_process(c->other);
    return getpid();
}

enum { FORK_AND_EXIT, FORK_AND_EXEC, VFORK_AND_EXEC, VFORK_AND_FAIL, VFORK_AND_CLOSE, SPAWN, SYSTEM };
static char *const true_command[] = {"/bin/true", NULL};
/* A child of vfork whose exec fails leaves its errno here, where its parent can see it. */
static volatile int exec_error;

static pid_t start_with_vfork(long way)
{
    const char *volatile path = way == VFORK_AND_FAIL ? "/nonexistent" : true_command[0];
    volatile bool closes_sockets = way == VFORK_AND_CLOSE;
    pid_t child = vfork();
    if (child == 0) {
        for (int slot = 0; slot < SLOTS && closes_sockets; slot++)
            close(self->fds[slot]);
        execv(path, true_command);
        exec_error = errno;
        _exit(127);
    }
    return child;
}

/* Runs a short-lived child that uses no socket, and returns its wait status. */
static long run_helper(call *c)
{
    pid_t child = -1;
    int status;
    exec_error = 0;
    if (c->argument == SYSTEM) {
        return system("exit 3");
    } else if (c->argument == SPAWN) {
        errno = posix_spawn(&child, true_command[0], NULL, NULL, true_command, environ);
    } else if (c->argument >= VFORK_AND_EXEC) {
        child = start_with_vfork(c->argument);
    } else if ((child = fork()) == 0) {
        if (c->argument == FORK_AND_EXEC)
            execv(true_command[0], true_command);
        exit(0);
    }
    add_detail(c, exec_error);
    return child < 0 || waitpid(child, &status, 0) < 0 ? -1 : status;
}

/* The new image serves the same process, and its first reply is this step's. */
static long do_exec(call *c)
{
    (void)c;
    for (int slot = 0; slot < SLOTS; slot++)
        if (self->fds[slot] >= 0 && unseen_call(SYS_fcntl, self->fds[slot], F_GETFD, 0, 0, 0) == FD_CLOEXEC)
            self->fds[slot] = -1;
    return execl("/proc/self/exe", "differential", "--worker", (char[]){'0' + own_process(), 0}, NULL);
}

static long failed_exec(call *c)
{
    (void)c;
    return execv("/nonexistent", true_command);
}

enum { BY_EXIT, BY_UNDERSCORE_EXIT, BY_QUICK_EXIT, BY_ABORT };

static long do_exit(call *c)
{
    switch (c->argument) {
    case BY_EXIT: exit(7);
    case BY_UNDERSCORE_EXIT: _exit(7);
    case BY_QUICK_EXIT: quick_exit(7);
    default: abort();
    }
}

enum { IN_ATEXIT, IN_AT_QUICK_EXIT, IN_DESTRUCTOR, IN_STDIO_FLUSH };
static call last_write;
static bool writes_in_destructor;

static void write_last(void)
{
    if (operation_named("write")->perform(&last_write) < 0)
        self->error_at_exit = errno;
}

__attribute__((destructor)) static void destructor(void)
{
    if (writes_in_destructor)
        write_last();
}

/* Exits, and writes on the way out. */
static long write_at_exit(call *c)
{
    static char buffer[2 * LARGEST];
    last_write = *c;
    writes_in_destructor = c->argument == IN_DESTRUCTOR;
    if (c->argument == IN_ATEXIT) {
        atexit(write_last);
    } else if (c->argument == IN_AT_QUICK_EXIT) {
        at_quick_exit(write_last);
        quick_exit(7);
    } else if (c->argument == IN_STDIO_FLUSH) {
        FILE *stream = fdopen(c->fd, "w");
        setvbuf(stream, buffer, _IOFBF, sizeof buffer);
        shared->ends[END_OF(c->slot)].written += fwrite(outgoing(c), 1, c->size, stream);
    }
    exit(7);
}

static long mask_signals(call *c)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGRTMIN + INTERRUPTING);
    sigaddset(&set, SIGRTMIN + RESTARTING);
    self->masks_signals = c->argument == SIG_BLOCK;
    return sigprocmask(c->argument, &set, NULL);
}

static long set_sigpipe(call *c)
{
    self->dies_of_sigpipe = c->argument;
    return signal(SIGPIPE, self->dies_of_sigpipe ? SIG_DFL : SIG_IGN) == SIG_ERR ? -1 : 0;
}

static long set_limit(int resource, rlim_t soft)
{
    struct rlimit limit;
    getrlimit(resource, &limit);
    limit.rlim_cur = soft;
    return setrlimit(resource, &limit);
}

static long limit_files(call *c)
{
    self->has_few_files = c->argument < FIRST_FREE_FD;
    return set_limit(RLIMIT_NOFILE, c->argument);
}

static long limit_file_size(call *c) { return set_limit(RLIMIT_FSIZE, c->argument); }
static long limit_memory(call *c) { return set_limit(RLIMIT_AS, c->argument << 20); }

const operation process_operations[] = {
    {"fork", FORKING, 4, WITH_OTHER, do_fork, NULL},
    {"helper", HELPERS, 3, NEEDS_FILES, run_helper,
     CHOICES({"fork+exit", FORK_AND_EXIT}, {"fork+exec", FORK_AND_EXEC}, {"vfork+exec", VFORK_AND_EXEC},
             {"vfork+failed-exec", VFORK_AND_FAIL}, {"vfork+close+exec", VFORK_AND_CLOSE}, {"posix_spawn", SPAWN}, {"system", SYSTEM})},
    {"exec", EXEC, 2, CLOSES_MANY | NEEDS_FILES, do_exec, NULL},
    {"failed_exec", EXEC, 1, 0, failed_exec, NULL},
    {"exit", EXITS, 2, ENDS_PROCESS | CLOSES_MANY, do_exit,
     CHOICES({"exit", BY_EXIT}, {"_exit", BY_UNDERSCORE_EXIT}, {"quick_exit", BY_QUICK_EXIT}, {"abort", BY_ABORT})},
    {"write_at_exit", EXITS, 1, ON_SOCKET | SIZED | WRITES | PIECEMEAL | ENDS_PROCESS | CLOSES_MANY, write_at_exit,
     CHOICES({"atexit", IN_ATEXIT}, {"at_quick_exit", IN_AT_QUICK_EXIT}, {"destructor", IN_DESTRUCTOR}, {"stdio", IN_STDIO_FLUSH})},
    {"sigprocmask", SIGNALS, 4, OBSERVES, mask_signals, CHOICES(NAMED(SIG_BLOCK), NAMED(SIG_UNBLOCK))},
    {"SIGPIPE", SIGNALS, 1, OBSERVES, set_sigpipe, CHOICES({"SIG_DFL", true}, {"SIG_IGN", false})},
    {"RLIMIT_NOFILE", LIMITS, 3, 0, limit_files, CHOICES(NAMED(0), NAMED(1), NAMED(3), NAMED(100), NAMED(1024))},
    {"RLIMIT_FSIZE", LIMITS, 1, 0, limit_file_size, CHOICES(NAMED(0), NAMED(4096))},
    {"RLIMIT_AS", LIMITS, 1, 0, limit_memory, CHOICES({"32MiB", 32}, {"256MiB", 256})},
    {0},
};
