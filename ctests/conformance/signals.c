/* Signals and cancellation in blocking calls. */
#include "harness.h"

#include <setjmp.h>
#include <sys/time.h>

static volatile sig_atomic_t calls;
static pair ends;
static char byte;

static void count(int signal)
{
    calls += signal != 0;
}

static void handle(int signal, void (*handler)(int), int flags)
{
    OK(sigaction(signal, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL));
}

static pthread_t target;

/* Signals the target, and then gives it something to read. */
static void *interrupt(void *fd)
{
    await_asleep(target);
    pthread_kill(target, SIGUSR1);
    await_asleep(target);
    say(FD(fd), "x");
    return NULL;
}

static void *interrupt_late(void *fd)
{
    await_asleep(target);
    sleep_ms(scaled(300));
    return interrupt(fd);
}

static pthread_t interrupt_soon(int flags)
{
    handle(SIGUSR1, count, flags);
    target = pthread_self();
    return spawn(interrupt, ends.client);
}

CASE(read_restarts_only_when_asked, 0)
{
    ends = new_pair();
    pthread_t thread = interrupt_soon(SA_RESTART);
    EQUAL(read(ends.server, &byte, 1), 1);
    join(thread);
    thread = interrupt_soon(0);
    FAILS(read(ends.server, &byte, 1), EINTR);
    hear(ends.server, "x");
    join(thread);
    set_timeout(ends.server, SO_RCVTIMEO, PATIENCE_MS);
    interrupt_soon(SA_RESTART);
    FAILS(read(ends.server, &byte, 1), EINTR);
    EQUAL(calls, 3);
}

CASE(each_handler_decides_for_itself, 0)
{
    ends = new_pair();
    for (int round = 0; round < 4; round++) {
        bool restarts = round % 2 == 0;
        handle(SIGINT, count, restarts ? 0 : SA_RESTART);
        handle(SIGUSR1, count, restarts ? SA_RESTART : 0);
        target = pthread_self();
        pthread_t thread = spawn(interrupt_late, ends.client);
        if (!restarts)
            FAILS(read(ends.server, &byte, 1), EINTR);
        EQUAL(read(ends.server, &byte, 1), 1);
        join(thread);
        EQUAL(calls, round + 1);
    }
}

static void *only_interrupt(void *unused)
{
    await_asleep(target);
    pthread_kill(target, SIGUSR1);
    return unused;
}

CASE(accept_is_interrupted, NO_DATA)
{
    int listener = new_listener();
    handle(SIGUSR1, count, 0);
    target = pthread_self();
    spawn(only_interrupt, 0);
    FAILS(accept(listener, NULL, NULL), EINTR);
}

CASE(poll_never_restarts, 0)
{
    ends = new_pair();
    interrupt_soon(SA_RESTART);
    FAILS(poll(&(struct pollfd){ends.server, POLLIN, 0}, 1, -1), EINTR);
}

CASE(broken_pipe_raises_a_signal, 0)
{
    ends = new_pair();
    handle(SIGPIPE, count, 0);
    OK(shutdown(ends.client, SHUT_WR));
    FAILS(send(ends.client, "x", 1, MSG_NOSIGNAL), EPIPE);
    EQUAL(calls, 0);
    FAILS(write(ends.client, "x", 1), EPIPE);
    FAILS(writev(ends.client, &(struct iovec){"x", 1}, 1), EPIPE);
#ifdef USE_RSOCKETS
    /* Programs that were written for stock do not expect the signal. */
    EQUAL(calls, 0);
#else
    EQUAL(calls, 2);
#endif
}

static void note_cleanup(void *unused)
{
    calls += !unused;
}

static void *read_for_ever(void *fd)
{
    pthread_cleanup_push(note_cleanup, NULL);
    while (read(FD(fd), &byte, 1) == 1)
        ;
    pthread_cleanup_pop(0);
    return NULL;
}

CASE(cancelled_reader, 0)
{
    ends = new_pair();
    for (int i = 1; i <= 3; i++) {
        pthread_t reader = spawn(read_for_ever, ends.server);
        await_asleep(reader);
        OK(pthread_cancel(reader));
        CHECK(join(reader) == PTHREAD_CANCELED && calls == i);
    }
    interrupt_soon(SA_RESTART);
    EQUAL(read(ends.server, &byte, 1), 1);
}

/* The rest needs the preload's hold on signal handlers. */
#ifndef USE_RSOCKETS

static sigjmp_buf escape;

static void jump(int signal)
{
    siglongjmp(escape, signal);
}

CASE(jump_out_of_read, 0)
{
    ends = new_pair();
    pthread_t thread = interrupt_soon(0);
    handle(SIGUSR1, jump, 0);
    if (!sigsetjmp(escape, 1))
        EQUAL(read(ends.server, &byte, 1), -2);
    pthread_t reader = spawn(read_for_ever, ends.server);
    join(thread);
    OK(close(ends.client));
    join(reader);
}

static void write_from_handler(int signal)
{
    calls += write(ends.client, "!", 1) == 1 && signal;
}

CASE(handler_writes_to_the_socket_in_use, 0)
{
    ends = new_pair();
    handle(SIGALRM, write_from_handler, SA_RESTART);
    OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 3000}, {0, 3000}}, NULL));
    int marks = 0;
    while (marks < 200) {
        say(ends.client, ".");
        for (byte = 0; byte != '.'; marks += byte == '!')
            EQUAL(read(ends.server, &byte, 1), 1);
    }
    OK(setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_sec = scaled(30)}, NULL));
    signal(SIGALRM, SIG_DFL);
    while (marks < calls) {
        hear(ends.server, "!");
        marks++;
    }
    EQUAL(marks, calls);
}

CASE(masks_apply_only_during_the_wait, 0)
{
    sigset_t blocked, none;
    fd_set in;
    struct epoll_event event = {.events = EPOLLIN};
    ends = new_pair();
    int set = epoll_create(1);
    OK(epoll_ctl(set, EPOLL_CTL_ADD, ends.server, &event));
    handle(SIGUSR1, count, SA_RESTART);
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    OK(sigprocmask(SIG_BLOCK, &blocked, &none));
    raise(SIGUSR1);
    FAILS(ppoll(&(struct pollfd){ends.server, POLLIN, 0}, 1, NULL, &none), EINTR);
    raise(SIGUSR1);
    FD_ZERO(&in);
    FD_SET(ends.server, &in);
    FAILS(pselect(ends.server + 1, &in, NULL, NULL, NULL, &none), EINTR);
    raise(SIGUSR1);
    FAILS(epoll_pwait(set, &event, 1, -1, &none), EINTR);
    raise(SIGUSR1);
    EQUAL(calls, 3);
}

CASE(handlers_read_back_as_installed, NO_DATA)
{
    struct sigaction old;
    handle(SIGUSR1, count, SA_RESETHAND);
    OK(sigaction(SIGUSR1, NULL, &old));
    CHECK(old.sa_handler == count && !(old.sa_flags & SA_SIGINFO));
    raise(SIGUSR1);
    CHECK(calls == 1 && signal(SIGUSR1, jump) == SIG_DFL && signal(SIGUSR1, SIG_IGN) == jump);
    FAILS(sigaction(SIGKILL, &old, NULL), EINVAL);
}

#endif
