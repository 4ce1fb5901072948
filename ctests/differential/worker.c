/* The worker's loop. It talks to the conductor by raw system calls, so that rsock sees only the program's calls. */
#include "worker.h"

#include <sys/mman.h>
#include <sys/syscall.h>

shared_state *shared;
process_state *self;
const unsigned char *pattern;

int own_process(void)
{
    return self - shared->processes;
}

void become_process(int process)
{
    self = &shared->processes[process];
}

void add_detail(call *c, long detail)
{
    if (c->result.detail_count < MOST_DETAILS)
        c->result.details[c->result.detail_count++] = detail;
}

static void note_signal(int number, siginfo_t *info, void *context)
{
    (void)context;
    self->signal_digest = self->signal_digest * 1009 + number * 101 + (info->si_code == SI_QUEUE ? info->si_int : 0);
    self->signal_count++;
}

void handle_signal(int number, int flags)
{
    struct sigaction action = {.sa_sigaction = note_signal, .sa_flags = SA_SIGINFO | flags};
    sigfillset(&action.sa_mask);
    REQUIRE(!sigaction(number, &action, NULL));
}

/* Reads or writes one message. The worker ends if the conductor has gone. */
static void exchange(long number, void *message, long size)
{
    long done;
    do
        done = unseen_call(number, FIRST_CHANNEL_FD + own_process(), (long)message, size, 0, 0);
    while (done == -EINTR);
    if (done != size)
        _exit(2);
}

void worker_main(int process)
{
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, SHARED_FD, 0);
    pattern = mmap(NULL, PATTERN_SIZE, PROT_READ, MAP_SHARED, PATTERN_FD, 0);
    REQUIRE(shared != MAP_FAILED && pattern != MAP_FAILED);
    become_process(process);
    handle_signal(SIGRTMIN + INTERRUPTING, 0);
    handle_signal(SIGRTMIN + RESTARTING, SA_RESTART);
    handle_signal(SIGPIPE, 0);
    self->dies_of_sigpipe = false;
    exchange(SYS_write, &(result){.value = getpid()}, sizeof(result));
    for (;;) {
        command next;
        exchange(SYS_read, &next, sizeof next);
        const operation *o = operation_named(next.operation);
        call c = {self->fds[next.slot], next.slot, next.other, next.size, next.argument, {0}};
        errno = 0;
        c.result.value = o->perform(&c);
        if (c.result.value < 0)
            c.result.error = errno;
        exchange(SYS_write, &c.result, sizeof c.result);
    }
}
