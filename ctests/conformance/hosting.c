/* The library is a guest in its process: it takes neither the program's heap, its signals nor its descriptors. */
#include "harness.h"

#include <malloc.h>
#include <sys/resource.h>
#include <sys/time.h>

static size_t heap_in_use(void)
{
    struct mallinfo2 info = mallinfo2();
    return info.uordblks + info.hblkhd;
}

static int handler_listener;
static pair handler_pair;

static void make_a_busy_connection(int signal)
{
    handler_pair.client = dial(handler_listener);
    handler_pair.server = accept(handler_listener, NULL, NULL);
    for (int i = 0; i < 10 * signal; i++) {
        say(handler_pair.client, "ping");
        hear(handler_pair.server, "ping");
    }
}

/* A handler may have interrupted malloc, so nothing that it calls may allocate there. */
CASE(a_handler_makes_connections_without_malloc, ANCHORED | SHM_ONLY)
{
    handler_listener = new_listener();
    signal(SIGUSR1, make_a_busy_connection);
    size_t before = heap_in_use();
    OK(raise(SIGUSR1));
    EQUAL(heap_in_use(), before);
    reach_lane(handler_pair);
}

static void exhaust_memory(void)
{
    rlim_t limit = number_in("/proc/self/status", "VmSize: %ld") * 1024 + (1 << 20);
    OK(setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit}));
    for (size_t size = 1 << 20; size >= 8; size /= 2)
        for (void *volatile block; (block = malloc(size));)
            ;
}

/* The stack cannot grow either once the address space is used up. */
static __attribute__((noinline)) void grow_stack(void)
{
    volatile char room[512 << 10];
    for (size_t at = 0; at < sizeof room; at += 4096)
        room[at] = 0;
}

CASE(connections_work_when_memory_has_run_out, ANCHORED | SHM_ONLY)
{
    pair old = half_read_pair();
    int listener = listener_at(host, 4096), set = epoll_create1(0);
    send_pattern(old.server, 0, 100000);
    grow_stack();
    exhaust_memory();
    for (int i = 0; i < 400; i++) {
        int client = dial(listener), server = accept(listener, NULL, NULL);
        OK(epoll_ctl(set, EPOLL_CTL_ADD, server, &(struct epoll_event){.events = EPOLLIN}));
        for (int trip = 0; trip < 40; trip++) {
            say(client, "ping");
            EQUAL(epoll_wait(set, &(struct epoll_event){0}, 1, PATIENCE_MS), 1);
            hear(server, "ping");
        }
    }
    OK(shutdown(old.server, SHUT_WR));
    expect_pattern(old.client, 0, 100000);
    expect_pattern(old.server, READ, SENT - READ);
}

CASE(the_child_of_vfork_shares_memory, ANCHORED)
{
    static volatile int failure;
    pair p = new_pair();
    OK(fcntl(p.client, F_SETFD, FD_CLOEXEC) || fcntl(p.server, F_SETFD, FD_CLOEXEC));
    pid_t child = vfork();
    if (!child) {
        close(p.client);
        execl("/nonexistent", "nonexistent", NULL);
        failure = errno;
        _exit(0);
    }
    EQUAL(failure, ENOENT);
    expect_exit(child, 0);
    CHECK(!on_lane || takes_lane(p.client, p.server));
}

CASE(the_child_of_vfork_gets_the_unread_bytes, ANCHORED)
{
    for (volatile int way = 0; way < 2; way++) {
        pair p = half_read_pair();
        char command[80];
        snprintf(command, sizeof command, "test $(head -c 5000 <&%d | wc -c) = 5000", way ? 0 : 100);
        EQUAL(dup2(p.server, 100), 100);
        OK(fcntl(p.client, F_SETFD, FD_CLOEXEC));
        pid_t child = vfork();
        if (!child) {
            if (way)
                dup2(p.server, 0);
            closefrom(way ? 3 : 101);
            execl("/bin/bash", "bash", "-c", command, NULL);
            _exit(1);
        }
        expect_exit(child, 0);
        say(p.client, "more");
        hear(p.server, "more");
    }
}

enum { SIGNALS = 2000 };
static volatile int signals_seen, signals_out_of_order;
static pthread_t player;

static void note_order(int signal, siginfo_t *info, void *context)
{
    signals_out_of_order += !signal || !context || info->si_value.sival_int != signals_seen;
    signals_seen++;
}

static void *queue_signals(void *unused)
{
    for (int i = 0; i < SIGNALS; i++) {
        while (pthread_sigqueue(player, SIGRTMIN, (union sigval){i}))
            sleep_ms(1);
        if (i % 20 == 0)
            sleep_ms(1);
    }
    return unused;
}

CASE(real_time_signals_keep_their_order, ANCHORED | SHM_ONLY)
{
    pair p = new_pair();
    char block[20000];
    OK(sigaction(SIGRTMIN, &(struct sigaction){.sa_sigaction = note_order, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL));
    player = pthread_self();
    pthread_t sender = spawn(queue_signals, 0);
    memset(block, 0, sizeof block);
    while (signals_seen < SIGNALS)
        EQUAL(recv(p.server, block, write(p.client, block, sizeof block), MSG_DONTWAIT) > 0, 1);
    join(sender);
    OK(signals_out_of_order);
}

static volatile int handled;

static void count_signal(int signal)
{
    handled += signal > 0;
}

CASE(a_waits_mask_lets_a_pending_signal_in_at_once, ANCHORED)
{
    pair p = new_pair();
    sigset_t blocked, open;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    OK(sigprocmask(SIG_BLOCK, &blocked, &open));
    signal(SIGUSR1, count_signal);
    OK(raise(SIGUSR1));
    FAILS(ppoll(&(struct pollfd){p.server, POLLIN, 0}, 1, &(struct timespec){0, 0}, &open), EINTR);
    EQUAL(handled, 1);
    /* A descriptor that is ready comes first. */
    say(p.client, "ready");
    await(p.server, POLLIN);
    OK(raise(SIGUSR1));
    EQUAL(ppoll(&(struct pollfd){p.server, POLLIN, 0}, 1, NULL, &open), 1);
    EQUAL(handled, 1);
}

static void *signal_and_then_write(void *fd)
{
    await_asleep(player);
    OK(pthread_kill(player, SIGUSR1));
    /* This wakes the library's wait, which finds nothing and sleeps again. */
    CHECK(fdopen(FD(fd), "w"));
    sleep_ms(50);
    OK(handled);
    say(FD(fd), "now");
    return NULL;
}

CASE(a_waits_mask_keeps_a_signal_out_until_it_returns, ANCHORED)
{
    pair p = new_pair();
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    signal(SIGUSR1, count_signal);
    player = pthread_self();
    pthread_t other = spawn(signal_and_then_write, p.client);
    EQUAL(ppoll(&(struct pollfd){p.server, POLLIN, 0}, 1, NULL, &blocked), 1);
    EQUAL(handled, 1);
    join(other);
}

static void *hear_goodbye(void *fd)
{
    char word[7];
    EQUAL(recv(FD(fd), word, sizeof word, MSG_WAITALL), sizeof word);
    return NULL;
}

CASE(the_program_gets_every_descriptor_of_its_limit, ANCHORED | SHM_ONLY)
{
    enum { LIMIT = 256, THREADS = 8 };
    pair pairs[THREADS];
    pthread_t threads[THREADS];
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}));
    for (int i = 0; i < THREADS; i++) {
        pairs[i] = new_pair();
        await_asleep(threads[i] = spawn(hear_goodbye, pairs[i].server));
    }
    send_pattern(pairs[0].server, 0, SENT);
    while (socket(AF_UNIX, SOCK_STREAM, 0) >= 0)
        ;
    EQUAL(errno, EMFILE);
    /* The library's own descriptors are close-on-exec, and the program's here are not. */
    for (int fd = 3; fd < LIMIT; fd++)
        OK(fcntl(fd, F_GETFD) ? fd : 0);
    for (int i = 0; i < THREADS; i++) {
        say(pairs[i].client, "goodbye");
        join(threads[i]);
    }
    expect_pattern(pairs[0].client, 0, SENT);
}

static void echo_slowly(int fd)
{
    for (char byte; read(fd, &byte, 1) == 1;) {
        sleep_ms(20);
        EQUAL(write(fd, &byte, 1), 1);
    }
}

/* The second way is that of another process, which no hook of this one sees. */
CASE(a_tiny_descriptor_limit_leaves_open_sockets_working, ANCHORED | SHM_ONLY)
{
    for (int way = 0; way < 4; way++) {
        pid_t worker = fork(), peer;
        if (!worker) {
            char byte = '?', command[80];
            int fd = pair_with_child(echo_slowly, &peer);
            rlim_t limit = way % 2;
            snprintf(command, sizeof command, "prlimit --pid %d --nofile=%d", getpid(), way % 2);
            OK(fcntl(fd, F_SETFD, FD_CLOEXEC));
            OK(way < 2 ? setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, limit}) : system(command));
            for (int i = 0; i < 3; i++) {
                EQUAL(write(fd, &byte, 1), 1);
                CHECK(!limit || poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1) == 1);
                EQUAL(read(fd, &byte, 1), 1);
            }
            _exit(0);
        }
        expect_exit(worker, 0);
    }
}

static volatile sig_atomic_t forks;

static void fork_and_reap(int signal)
{
    pid_t child = fork();
    if (!child)
        _exit(signal);
    forks += waitpid(child, NULL, 0) == child;
}

/* With one thread, the C library's fork takes none of malloc's locks. The library's own thread must not change that. */
CASE(a_handler_may_fork_while_malloc_is_interrupted, ANCHORED | SHM_ONLY)
{
    pair p = new_pair();
    signal(SIGVTALRM, fork_and_reap);
    OK(setitimer(ITIMER_VIRTUAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL));
    for (unsigned size = 0; forks < 20; size++) {
        void *volatile block = malloc(2000 + size % 50000);
        free(block);
    }
    OK(setitimer(ITIMER_VIRTUAL, &(struct itimerval){0}, NULL));
    CHECK(!on_lane || takes_lane(p.client, p.server));
}

CASE(a_child_that_may_open_nothing_reads_its_parents_lane, ANCHORED)
{
    pair p = new_pair();
    say(p.client, "for the child");
    pid_t child = fork();
    if (!child) {
        OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, 3}));
        hear(p.server, "for the child");
        _exit(0);
    }
    expect_exit(child, 0);
}
