/* Urgent data and large sends, which of the native protocols only SDP has. */
#include "harness.h"

static volatile sig_atomic_t urgent_signals;

static void count_signal(int number)
{
    urgent_signals += number == SIGURG;
}

CASE(urgent_data_stops_a_read_at_its_mark, NEEDS_URGENT)
{
    char got[9];
    for (int is_inline = 0; is_inline < 2; is_inline++) {
        pair p = new_pair();
        signal(SIGURG, count_signal);
        OK(fcntl(p.server, F_SETOWN, getpid()));
        set_int(p.server, SOL_SOCKET, SO_OOBINLINE, is_inline);
        FAILS(recv(p.server, got, 1, MSG_OOB), EINVAL);
        CHECK(send(p.client, "ab!", 3, MSG_OOB) == 3 && write(p.client, "cd", 2) == 2);
        while (urgent_signals == is_inline)
            sleep_ms(5);
        EQUAL(await(p.server, POLLPRI), POLLIN | POLLOUT | POLLPRI);
        CHECK(!sockatmark(p.server) && recv(p.server, got, 5, MSG_WAITALL) == 2 && sockatmark(p.server) == 1);
        if (!is_inline)
            CHECK(recv(p.server, got, 9, MSG_OOB | MSG_PEEK) == 1 && recv(p.server, got, 9, MSG_OOB) == 1 && got[0] == '!');
        FAILS(recv(p.server, got, 1, MSG_OOB), EINVAL);
        EQUAL(recv(p.server, got, 2 + is_inline, MSG_WAITALL), 2 + is_inline);
        CHECK(!memcmp(got, &"!cd"[!is_inline], 2 + is_inline) && events_now(p.server) == POLLOUT);
    }
}

static void *read_up_to_the_mark(void *fd)
{
    char got[5];
    EQUAL(recv(FD(fd), got, sizeof got, MSG_WAITALL), 2);
    EQUAL(sockatmark(FD(fd)), 1);
    return NULL;
}

CASE(urgent_data_ends_a_read_that_is_waiting_for_more, NEEDS_URGENT)
{
    for (int has_more = 0; has_more < 2; has_more++) {
        pair p = new_pair();
        say(p.client, "ab");
        await(p.server, POLLIN);
        pthread_t reader = spawn(read_up_to_the_mark, p.server);
        await_asleep(reader);
        EQUAL(send(p.client, "!", 1, MSG_OOB), 1);
        if (has_more)
            say(p.client, "cde");
        join(reader);
    }
}

enum { SIZE = 3 << 20 };
static unsigned char large[SIZE];

static void *expect_large(void *fd)
{
    expect_pattern(FD(fd), 0, SIZE);
    return NULL;
}

static void send_large(int fd)
{
    copy_pattern(pattern_sent_by(fd), 0, large, SIZE);
    EQUAL(write(fd, large, SIZE), SIZE);
    memset(large, 0, SIZE);
}

/* rxe counts each send that it receives. Copied, half a MiB would take sixteen. */
CASE(a_large_blocking_send_is_read_by_the_peer, SDP_ONLY)
{
    static unsigned char half[512 << 10];
    pair p = new_pair();
    sleep_ms(100);
    long before = number_in("/sys/class/infiniband/rxe0/ports/1/hw_counters/rdma_recvs", "%ld");
    EQUAL(write(p.client, half, sizeof half), sizeof half);
    EQUAL(recv(p.server, half, sizeof half, MSG_WAITALL), sizeof half);
    sleep_ms(30);
    CHECK(number_in("/sys/class/infiniband/rxe0/ports/1/hw_counters/rdma_recvs", "%ld") - before < 8);
    pthread_t reader = spawn(expect_large, p.server);
    send_large(p.client);
    join(reader);
}

static pid_t sleeper;

static void *wake_later(void *unused)
{
    sleep_ms(2000);
    OK(kill(sleeper, SIGCONT));
    return unused;
}

CASE(a_large_send_to_a_stopped_peer_arrives_whole, 0)
{
    int listener = new_listener();
    if (!(sleeper = fork())) {
        int fd = dial(listener);
        hear(fd, "stop");
        raise(SIGSTOP);
        expect_pattern(fd, 0, SIZE);
        exit(0);
    }
    int fd = accept(listener, NULL, NULL);
    say(fd, "stop");
    EQUAL(waitpid(sleeper, NULL, WUNTRACED), sleeper);
    spawn(wake_later, 0);
    send_large(fd);
    expect_exit(sleeper, 0);
}

static void ignore_signal(int number)
{
    (void)number;
}

/* The send must return although the peer cannot answer, and the peer must not see what the buffer holds afterwards. */
static void send_to_stopped_peer(size_t len, bool is_interrupted)
{
    int listener = new_listener();
    pid_t peer = fork();
    if (!peer) {
        int fd = dial(listener);
        hear(fd, "stop");
        raise(SIGSTOP);
        ssize_t got = recv(fd, large, SIZE, MSG_WAITALL);
        CHECK(got > (ssize_t)sizeof len && !memchr(large, 0, got - sizeof len));
        memcpy(&len, large + got - sizeof len, sizeof len);
        EQUAL(got - sizeof len, len);
        exit(0);
    }
    int fd = accept(listener, NULL, NULL);
    say(fd, "stop");
    EQUAL(waitpid(peer, NULL, WUNTRACED), peer);
    memset(large, 1, len);
    OK(sigaction(SIGURG, &(struct sigaction){.sa_handler = ignore_signal}, NULL));
    timer_t timer;
    OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGURG}, &timer));
    struct timespec period = {.tv_nsec = is_interrupted ? 50000000 : 0};
    OK(timer_settime(timer, 0, &(struct itimerspec){period, period}, NULL));
    ssize_t sent = write(fd, large, len);
    OK(timer_delete(timer));
    CHECK(is_interrupted ? sent > 0 : sent == (ssize_t)len);
    memset(large, 0, len);
    OK(kill(peer, SIGCONT));
    CHECK(write(fd, &sent, sizeof sent) == sizeof sent && !shutdown(fd, SHUT_WR));
    expect_exit(peer, 0);
}

CASE(a_large_send_returns_while_the_peer_is_stopped, SDP_ONLY)
{
    send_to_stopped_peer(300000, false);
}

CASE(an_interrupted_large_send_reports_what_will_arrive, SDP_ONLY)
{
    send_to_stopped_peer(SIZE / 2, true);
}
