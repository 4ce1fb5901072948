/* Shutdown, close, resets and exit. */
#include "../unseen_call.h"
#include "harness.h"

#include <linux/filter.h>

#define ENDED (POLLIN | POLLOUT | POLLRDHUP)

static char byte;

CASE(half_close, 0)
{
    pair p = new_pair();
    say(p.client, "last");
    OK(shutdown(p.client, SHUT_WR));
    EQUAL(events_now(p.client), POLLOUT);
    FAILS(send(p.client, "x", 1, MSG_NOSIGNAL), EPIPE);
    EQUAL(await(p.server, POLLRDHUP), ENDED);
    hear(p.server, "last");
    EQUAL(read(p.server, &byte, 1), 0);
    send_pattern(p.server, 0, 60000);
    OK(shutdown(p.server, SHUT_WR));
    EQUAL(events_now(p.server), ENDED | POLLHUP);
    expect_pattern(p.client, 0, 60000);
    EQUAL(read(p.client, &byte, 1), 0);
    EQUAL(events_now(p.client), ENDED | POLLHUP);
    FAILS(shutdown(p.client, SHUT_RDWR), ENOTCONN);
}

static void *read_ends(void *fd)
{
    EQUAL(read(FD(fd), &byte, 1), 0);
    return NULL;
}

CASE(shutdown_of_reading_wakes_a_reader, 0)
{
    pair p = new_pair();
    pthread_t reader = spawn(read_ends, p.client);
    await_asleep(reader);
    OK(shutdown(p.client, SHUT_RD));
    join(reader);
    EQUAL(events_now(p.client), ENDED);
    say(p.client, "still");
    hear(p.server, "still");
}

CASE(writing_to_a_closed_peer, 0)
{
    pair p = new_pair();
    say(p.server, "bye");
    OK(close(p.server));
    EQUAL(await(p.client, POLLRDHUP), ENDED);
    hear(p.client, "bye");
    say(p.client, "x");
    EQUAL(await(p.client, POLLHUP), ENDED | POLLHUP | POLLERR);
    EQUAL(read(p.client, &byte, 1), 0);
    FAILS(send(p.client, "x", 1, MSG_NOSIGNAL), EPIPE);
    EQUAL(events_now(p.client), ENDED | POLLHUP);
}

CASE(close_with_unread_data_resets, 0)
{
    pair p = new_pair();
    address a;
    socklen_t len = sizeof a;
    say(p.client, "unread");
    say(p.server, "before");
    await(p.server, POLLIN);
    OK(close(p.server));
    EQUAL(await(p.client, POLLHUP), ENDED | POLLHUP | POLLERR);
    hear(p.client, "before");
    FAILS(read(p.client, &byte, 1), ECONNRESET);
    EQUAL(read(p.client, &byte, 1), 0);
    FAILS(send(p.client, "x", 1, MSG_NOSIGNAL), EPIPE);
    FAILS(getpeername(p.client, &a.any, &len), ENOTCONN);
}

CASE(linger_zero_resets, 0)
{
    pair p = new_pair();
    struct linger now = {1, 0};
    OK(setsockopt(p.server, SOL_SOCKET, SO_LINGER, &now, sizeof now));
    OK(close(p.server));
    await(p.client, POLLHUP);
    FAILS(write(p.client, "x", 1), ECONNRESET);
    EQUAL(get_int(p.client, SOL_SOCKET, SO_ERROR), 0);
}

/* Many times, since rsock's thread ends the lane meanwhile. */
CASE(a_short_read_leaves_the_reset_for_the_next, 0)
{
    for (int i = 0; i < (on_rdma || on_rdma_lane ? 3 : 1000); i++) {
        char got[10];
        pair p = new_pair();
        say(p.client, "unread");
        say(p.server, "before");
        await(p.server, POLLIN);
        await(p.client, POLLIN);
        OK(close(p.server));
        await(p.client, POLLHUP);
        EQUAL(recv(p.client, got, sizeof got, MSG_WAITALL), 6);
        FAILS(read(p.client, got, 1), ECONNRESET);
        OK(close(p.client));
    }
}

/* Drops the socket's incoming segments that have the PSH flag, which leaves the ones without data. */
static void drop_pushed_segments(int fd)
{
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, 13),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, 0x08, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, 0),
        BPF_STMT(BPF_RET | BPF_K, ~0u),
    };
    struct sock_fprog filter = {4, code};
    /* If rsock saw the filter, it would end the lane. */
    OK(unseen_call(SYS_setsockopt, fd, SOL_SOCKET, SO_ATTACH_FILTER, (long)&filter, sizeof filter));
}

/* TCP does not retransmit after a reset, so bytes that have been reported as readable must not need to travel again. */
CASE(readable_bytes_outlast_a_reset_on_a_lossy_path, ANCHORED)
{
    for (int has_unread = 0; has_unread < 2; has_unread++) {
        pair p = new_pair();
        if (has_unread) {
            say(p.client, "unread");
            await(p.server, POLLIN);
        } else {
            OK(setsockopt(p.server, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
        }
        say(p.server, "before");
        await(p.client, POLLIN);
        drop_pushed_segments(p.client);
        OK(close(p.server));
        await(p.client, POLLHUP);
        hear(p.client, "before");
        FAILS(read(p.client, &byte, 1), ECONNRESET);
    }
}

static void *write_is_reset(void *fd)
{
    FAILS(send(FD(fd), "x", 1, MSG_NOSIGNAL), ECONNRESET);
    return NULL;
}

CASE(close_wakes_a_blocked_writer, 0)
{
    pair p = new_pair();
    fill(p.client);
    pthread_t writer = spawn(write_is_reset, p.client);
    await_asleep(writer);
    OK(close(p.server));
    join(writer);
}

CASE(data_outlives_the_senders_close, 0)
{
    pair p = new_pair();
    size_t total = fill(p.client);
    OK(close(p.client));
    sleep_ms(200);
    expect_pattern(p.server, 0, total);
    EQUAL(read(p.server, &byte, 1), 0);
}

static void exit_without_close(void (*leave)(int))
{
    int listener = new_listener();
    pid_t child = fork();
    if (!child) {
        int fd = dial(listener);
        for (int i = 0; i < 1000; i++)
            send_pattern(fd, i * 50, 50);
        leave(0);
    }
    int server = accept(listener, NULL, NULL);
    expect_exit(child, 0);
    expect_pattern(server, 0, 50000);
    EQUAL(read(server, &byte, 1), 0);
}

CASE(exit_delivers_everything, 0)
{
    exit_without_close(exit);
#ifndef USE_RSOCKETS
    exit_without_close(_exit);
#endif
}

static void *write_for_ever(void *fd)
{
    while (true)
        say(FD(fd), "more");
    return NULL;
}

CASE(exit_while_threads_write, 0)
{
    int listener = new_listener();
    char sink[4096];
    pid_t child = fork();
    if (!child) {
        int fd = dial(listener);
        for (int i = 0; i < 3; i++)
            spawn(write_for_ever, fd);
        sleep_ms(200);
        exit(7);
    }
    int server = accept(listener, NULL, NULL);
    ssize_t got;
    while ((got = read(server, sink, sizeof sink)) > 0)
        ;
    EQUAL(got, 0);
    expect_exit(child, 7 << 8);
}

/* A known difference: nothing says that a killed process had sent all that it wrote. */
CASE(killed_peer, 0)
{
    int listener = new_listener();
    pid_t child = fork();
    if (!child) {
        int fd = dial(listener);
        for (double end = now_ms() + PATIENCE_MS; on_lane && !echoes_on_lane(fd); sleep_ms(1))
            CHECK(now_ms() < end);
        say(fd, "alive");
        pause();
    }
    int server = accept(listener, NULL, NULL);
    for (char word[5]; recv(server, word, 5, MSG_PEEK | MSG_WAITALL) == 5 && !memcmp(word, "echo?", 5);)
        hear(server, "echo?"), say(server, "echo?");
    hear(server, "alive");
    OK(kill(child, SIGKILL));
    await(server, POLLIN);
    if (on_rdma)
        FAILS(read(server, &byte, 1), ECONNRESET);
    EQUAL(read(server, &byte, 1), 0);
}
