/* Flags, options and threads that programs use rarely, on a connection that is on its fast path. */
#include "harness.h"

#include <linux/sockios.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

static char byte;

CASE(more_and_cork_lose_nothing, 0)
{
    pair p = new_pair();
    EQUAL(send(p.client, "a", 1, MSG_MORE), 1);
    EQUAL(send(p.client, "b", 1, MSG_EOR), 1);
    hear(p.server, "ab");
    set_int(p.client, IPPROTO_TCP, TCP_CORK, 1);
    say(p.client, "corked");
    EQUAL(get_int(p.client, IPPROTO_TCP, TCP_CORK), 1);
    set_int(p.client, IPPROTO_TCP, TCP_CORK, 0);
    hear(p.server, "corked");
    set_int(p.client, IPPROTO_TCP, TCP_CORK, 1);
    say(p.client, "last");
    OK(close(p.client));
    hear(p.server, "last");
    EQUAL(read(p.server, &byte, 1), 0);
}

CASE(nothing_is_queued_once_it_has_arrived, 0)
{
    int queued = 1;
    pair p = new_pair();
    say(p.client, "x");
    await(p.server, POLLIN);
    for (double end = now_ms() + PATIENCE_MS; queued && now_ms() < end; sleep_ms(1))
        OK(ioctl(p.client, SIOCOUTQ, &queued));
    EQUAL(queued, 0);
}

CASE(a_wild_pointer_is_loud, NO_DATA)
{
    int status;
    pid_t child = fork();
    if (!child) {
        void *volatile wild = (void *)8;
        OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
        FAILS(write(new_pair().client, wild, 8), EFAULT);
        _exit(0);
    }
    EQUAL(waitpid(child, &status, 0), child);
    if (on_lane || on_rdma)
        EQUAL(WTERMSIG(status), SIGSEGV);
    else /* It may have a lane all the same. */
        CHECK(!status || (getenv("LD_PRELOAD") && WTERMSIG(status) == SIGSEGV));
}

CASE(any_number_can_be_taken_with_dup2, ANCHORED | SHM_ONLY)
{
    pair p = half_read_pair();
    for (int fd = 20; fd < getdtablesize() && fd < 5000; fd++) {
        EQUAL(dup2(0, fd), fd);
        OK(close(fd));
    }
    expect_pattern(p.server, READ, SENT - READ);
}

CASE(linger_reads_back_and_delivers, 0)
{
    struct linger linger = {-1, -1};
    pair p = new_pair();
    OK(getsockopt(p.client, SOL_SOCKET, SO_LINGER, &linger, &(socklen_t){sizeof linger}));
    EQUAL(linger.l_onoff, 0);
    OK(setsockopt(p.client, SOL_SOCKET, SO_LINGER, &(struct linger){1, 5}, sizeof linger));
    send_pattern(p.client, 0, 5000);
    OK(getsockopt(p.client, SOL_SOCKET, SO_LINGER, &linger, &(socklen_t){sizeof linger}));
    CHECK(linger.l_onoff == 1 && linger.l_linger == 5);
    OK(close(p.client));
    expect_pattern(p.server, 0, 5000);
    EQUAL(read(p.server, &byte, 1), 0);
}

CASE(a_send_timeout_gives_a_short_count_and_then_eagain, 0)
{
    static char block[32 << 20];
    pair p = new_pair();
    set_timeout(p.client, SO_SNDTIMEO, 200);
    ssize_t sent = write(p.client, block, sizeof block);
    CHECK(sent > 0 && sent < (ssize_t)sizeof block);
    fill(p.client);
    while (write(p.client, block, 65536) > 0)
        ;
    EQUAL(errno, EAGAIN);
}

CASE(a_tiny_send_buffer_takes_a_whole_lane_back, ANCHORED)
{
    pair p = new_pair();
    ssize_t sent;
    static char block[200000];
    set_int(p.client, SOL_SOCKET, SO_SNDBUF, 4096);
    set_int(p.client, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 1000);
    CHECK((sent = send(p.client, block, sizeof block, MSG_DONTWAIT)) > 0);
    OK(shutdown(p.client, SHUT_WR));
    EQUAL(recv(p.server, block, sizeof block, MSG_WAITALL), sent);
    EQUAL(read(p.server, &byte, 1), 0);
    EQUAL(get_int(p.client, SOL_SOCKET, SO_SNDBUF), 8192);
    EQUAL(get_int(p.client, IPPROTO_TCP, TCP_NOTSENT_LOWAT), 1000);
}

CASE(tiny_buffers_hold_the_writer_back, ANCHORED)
{
    int listener = new_listener();
    set_int(listener, SOL_SOCKET, SO_RCVBUF, 4096);
    int client = dial(listener), server = accept(listener, NULL, NULL);
    set_int(client, SOL_SOCKET, SO_SNDBUF, 4096);
    events_now(server);
    CHECK(fill(client) < 64000);
}

CASE(vectors_with_flags, 0)
{
    pair p = new_pair();
    struct iovec one = {&byte, 1};
    /* Older kernels do not take this flag on a socket. */
    CHECK(preadv2(p.server, &one, 1, -1, RWF_NOWAIT) == -1 && (errno == EAGAIN || errno == EOPNOTSUPP));
    FAILS(preadv2(p.server, &one, 1, 0, 0), ESPIPE);
    EQUAL(pwritev2(p.client, &(struct iovec){"v", 1}, 1, -1, 0), 1);
    CHECK(preadv2(p.server, &one, 1, -1, 0) == 1 && byte == 'v');
}

CASE(a_waiting_peek_ends_with_the_stream, 0)
{
    char got[8];
    pair p = new_pair();
    say(p.client, "abc");
    OK(shutdown(p.client, SHUT_WR));
    EQUAL(recv(p.server, got, sizeof got, MSG_PEEK | MSG_WAITALL), 3);
    hear(p.server, "abc");
}

static void *abort_soon(void *fd)
{
    sleep_ms(300);
    OK(setsockopt(FD(fd), SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)) || close(FD(fd)));
    return NULL;
}

CASE(a_reset_is_not_lost_behind_a_short_count, 0)
{
    char got[8];
    pair p = new_pair();
    say(p.client, "abc");
    pthread_t closer = spawn(abort_soon, p.client);
    EQUAL(recv(p.server, got, sizeof got, MSG_WAITALL), 3);
    FAILS(read(p.server, got, 1), ECONNRESET);
    join(closer);
}

enum { THREADS = 4, RECORDS = 500 };
static _Atomic long sum_read, count_read;

static void *write_ones(void *fd)
{
    for (int i = 0; i < RECORDS; i++)
        EQUAL(write(FD(fd), "\1\2\3", 3), 3);
    return NULL;
}

static void *add_up(void *fd)
{
    unsigned char got[7];
    for (ssize_t len; (len = read(FD(fd), got, sizeof got));) {
        CHECK(len > 0);
        for (count_read += len; len--;)
            sum_read += got[len];
    }
    return NULL;
}

CASE(many_threads_on_each_end, 0)
{
    pthread_t writers[THREADS], readers[THREADS];
    pair p = new_pair();
    for (int i = 0; i < THREADS; i++)
        writers[i] = spawn(write_ones, p.client), readers[i] = spawn(add_up, p.server);
    for (int i = 0; i < THREADS; i++)
        join(writers[i]);
    OK(shutdown(p.client, SHUT_WR));
    for (int i = 0; i < THREADS; i++)
        join(readers[i]);
    CHECK(count_read == 3 * THREADS * RECORDS && sum_read == 2 * count_read);
}

static void *write_much(void *fd)
{
    send_pattern(FD(fd), 0, 65536);
    return NULL;
}

CASE(close_under_a_blocked_writer, 0)
{
    pair p = new_pair();
    size_t filled = fill(p.client);
    pthread_t writer = spawn(write_much, p.client);
    await_asleep(writer);
    OK(close(p.client));
    EQUAL(open("/dev/null", O_RDONLY) <= p.client, true);
    expect_pattern(p.server, 0, filled);
    expect_pattern(p.server, 0, 65536);
    join(writer);
    EQUAL(read(p.server, &byte, 1), 0);
}

static void *say_goodbye(void *fd)
{
    sleep_ms(100);
    say(FD(fd), "bye");
    return NULL;
}

static void leave_by_pthread_exit(int fd)
{
    spawn(say_goodbye, fd);
    pthread_exit(NULL);
}

CASE(a_process_ends_with_its_last_thread, 0)
{
    int listener = new_listener();
    pid_t child = fork();
    if (!child) {
        new_pair();
        leave_by_pthread_exit(dial(listener));
    }
    int server = accept(listener, NULL, NULL);
    hear(server, "bye");
    expect_exit(child, 0);
    EQUAL(read(server, &byte, 1), 0);
}

CASE(an_edge_comes_for_each_arrival_and_each_room, 0)
{
    struct epoll_event event = {EPOLLIN | EPOLLOUT | EPOLLET, {0}};
    pair p = new_pair();
    int set = epoll_create1(0);
    OK(epoll_ctl(set, EPOLL_CTL_ADD, p.client, &event));
    for (int round = 0; round < 2; round++) {
        size_t filled = fill(p.client);
        while (epoll_wait(set, &event, 1, 50))
            ;
        say(p.server, "x");
        CHECK(epoll_wait(set, &event, 1, PATIENCE_MS) == 1 && event.events & EPOLLIN);
        expect_pattern(p.server, 0, filled);
        do
            EQUAL(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
        while (!(event.events & EPOLLOUT));
    }
}

CASE(the_coming_of_a_lane_is_no_edge, ANCHORED)
{
    struct epoll_event event = {EPOLLIN | EPOLLOUT | EPOLLET, {0}};
    int listener = new_listener(), client = dial(listener), server = accept(listener, NULL, NULL), set = epoll_create1(0);
    OK(epoll_ctl(set, EPOLL_CTL_ADD, client, &event));
    events_now(server);
    EQUAL(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
    EQUAL(epoll_wait(set, &event, 1, 500), 0);
}

/* A set that had the socket before its lane, and still has it afterwards. */
CASE(a_one_shot_fires_once_through_every_switch, ANCHORED)
{
    struct epoll_event once = {EPOLLIN | EPOLLONESHOT, {0}}, event;
    int listener = new_listener(), client = dial(listener), server = accept(listener, NULL, NULL), set = epoll_create1(0);
    OK(epoll_ctl(set, EPOLL_CTL_ADD, server, &once));
    for (int i = 0; i < 200; i++) {
        say(client, "x");
        EQUAL(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
        if (i == 150)
            OK(fclose(fdopen(dup(server), "r")));
        EQUAL(epoll_wait(set, &event, 1, 1), 0);
        hear(server, "x");
        OK(epoll_ctl(set, EPOLL_CTL_MOD, server, &once));
    }
}
