/* Moving bytes. */
#include "harness.h"

enum { BULK = 3 << 20 };

static void *send_bulk(void *fd)
{
    send_pattern(FD(fd), 0, BULK);
    return NULL;
}

static void *expect_bulk(void *fd)
{
    expect_pattern(FD(fd), 0, BULK);
    return NULL;
}

CASE(both_ways_at_once, 0)
{
    pair p = new_pair();
    pthread_t threads[] = {spawn(send_bulk, p.client), spawn(send_bulk, p.server), spawn(expect_bulk, p.client)};
    expect_pattern(p.server, 0, BULK);
    for (int i = 0; i < 3; i++)
        join(threads[i]);
}

CASE(every_size_of_write, 0)
{
    pair p = new_pair();
    pthread_t reader = spawn(expect_bulk, p.server);
    srand(1);
    for (size_t at = 0, len; at < BULK; at += len) {
        len = 1 + rand() % (1 << rand() % 17);
        send_pattern(p.client, at, len = len < BULK - at ? len : BULK - at);
    }
    join(reader);
}

CASE(a_write_needs_no_reader, 0)
{
    pair p = new_pair();
    send_pattern(p.client, 0, 100000);
    for (int i = 0; i < 2000; i++)
        send_pattern(p.server, i, 1);
    expect_pattern(p.server, 0, 100000);
    expect_pattern(p.client, 0, 2000);
}

CASE(a_burst_arrives_though_its_writer_never_calls_again, 0)
{
    int listener = new_listener();
    if (!fork()) {
        int fd = dial(listener);
        for (int i = 0; i < 500; i++)
            send_pattern(fd, i * 3, 3);
        pause();
    }
    expect_pattern(accept(listener, NULL, NULL), 0, 1500);
}

CASE(full_socket, 0)
{
    pair p = new_pair();
    size_t total = fill(p.client);
    EQUAL(events_now(p.client), 0);
    set_timeout(p.client, SO_SNDTIMEO, 50);
    FAILS(send(p.client, "x", 1, 0), EAGAIN);
    expect_pattern(p.server, 0, total);
    EQUAL(await(p.client, POLLOUT), POLLOUT);
}

CASE(small_buffers, 0)
{
    int listener = new_socket(), client = new_socket();
    set_int(listener, SOL_SOCKET, SO_RCVBUF, 4096);
    set_int(client, SOL_SOCKET, SO_SNDBUF, 4096);
    OK(bind(listener, &host.any, size_of(&host)));
    OK(listen(listener, 1));
    OK(connect_to(client, local_name(listener)));
    size_t total = fill(client);
    CHECK(total > 0 && total < 100000);
    expect_pattern(accept(listener, NULL, NULL), 0, total);
}

CASE(peek_and_discard, 0)
{
    pair p = new_pair();
    char got[16] = "";
    say(p.client, "abc");
    EQUAL(recv(p.server, got, sizeof got, MSG_PEEK), 3);
    say(p.client, "def");
    EQUAL(recv(p.server, got, 6, MSG_PEEK | MSG_WAITALL), 6);
    OK(strcmp(got, "abcdef"));
    EQUAL(recv(p.server, NULL, 2, MSG_TRUNC), 2);
    hear(p.server, "cdef");
    FAILS(recv(p.server, got, 1, MSG_DONTWAIT), EAGAIN);
    FAILS(recv(p.server, got, 1, MSG_OOB), EINVAL);
}

CASE(zero_lengths, 0)
{
    pair p = new_pair();
    char byte;
    EQUAL(write(p.client, "", 0), 0);
    EQUAL(writev(p.client, NULL, 0), 0);
    EQUAL(read(p.server, &byte, 0), 0);
    FAILS(recv(p.server, &byte, 0, MSG_DONTWAIT), EAGAIN);
    say(p.client, "x");
    EQUAL(recv(p.server, &byte, 0, 0), 0);
    hear(p.server, "x");
}

CASE(vectors_and_messages, 0)
{
    pair p = new_pair();
    char a[3] = "", b[8] = "", control[64];
    struct iovec out[] = {{"ab", 2}, {NULL, 0}, {"cdefg", 5}}, in[] = {{a, 2}, {NULL, 0}, {b, 7}};
    EQUAL(writev(p.client, out, 3), 7);
    EQUAL(readv(p.server, in, 3), 7);
    CHECK(!strcmp(a, "ab") && !strcmp(b, "cdefg"));

    address from;
    struct msghdr message = {.msg_iov = out, .msg_iovlen = 3};
    EQUAL(sendmsg(p.server, &message, 0), 7);
    message = (struct msghdr){&from, sizeof from, in, 3, control, sizeof control, MSG_PEEK};
    EQUAL(recvmsg(p.client, &message, 0), 7);
    CHECK(message.msg_namelen == 0 && message.msg_controllen == 0 && message.msg_flags == 0);

    socklen_t len = sizeof from;
    EQUAL(sendto(p.server, "z", 1, 0, &host.any, size_of(&host)), 1);
    EQUAL(recvfrom(p.client, b, sizeof b, 0, &from.any, &len), 1);
    CHECK(b[0] == 'z' && len == 0);
}

CASE(bad_arguments_lose_nothing, 0)
{
    pair p = new_pair();
    static struct iovec many[1025];
    void *volatile null = NULL;
    volatile int negative = -1;
    struct msghdr message = {.msg_iov = many, .msg_iovlen = 1025};
    say(p.client, "kept");
    await(p.server, POLLIN);
    FAILS(read(p.server, null, 4), EFAULT);
    FAILS(write(p.client, null, 4), EFAULT);
    FAILS(readv(p.server, many, 1025), EINVAL);
    FAILS(writev(p.client, many, negative), EINVAL);
    FAILS(sendmsg(p.client, &message, 0), EMSGSIZE);
    FAILS(recvmsg(p.server, null, 0), EFAULT);
    FAILS(shutdown(p.client, 7), EINVAL);
    hear(p.server, "kept");
}

static void *trickle(void *fd)
{
    for (int i = 0; i < 4; i++) {
        sleep_ms(50);
        say(FD(fd), "ab");
    }
    return NULL;
}

CASE(wait_all_and_low_water, 0)
{
    pair p = new_pair();
    char got[16];
    pthread_t writer = spawn(trickle, p.client);
    EQUAL(recv(p.server, got, 8, MSG_WAITALL), 8);
    join(writer);

    set_int(p.server, SOL_SOCKET, SO_RCVLOWAT, 8);
    writer = spawn(trickle, p.client);
    await(p.server, POLLIN);
    EQUAL(recv(p.server, got, sizeof got, MSG_DONTWAIT), 8);
    join(writer);

    say(p.client, "end");
    OK(close(p.client));
    EQUAL(recv(p.server, got, sizeof got, MSG_WAITALL), 3);
}

CASE(receive_timeout, 0)
{
    pair p = new_pair();
    char got[4];
    set_timeout(p.server, SO_RCVTIMEO, 200);
    double start = now_ms();
    FAILS(read(p.server, got, 1), EAGAIN);
    CHECK(now_ms() - start >= 190);
    say(p.client, "x");
    await(p.server, POLLIN);
    EQUAL(recv(p.server, got, 4, MSG_WAITALL), 1);
}

CASE(success_leaves_errno_alone, 0)
{
    errno = EDOM;
    pair p = new_pair();
    pthread_t writer = spawn(trickle, p.client);
    hear(p.server, "abababab");
    join(writer);
    OK(close(p.server));
    EQUAL(errno, EDOM);
}

static void *echo_in_thread(void *fd)
{
    char byte;
    while (read(FD(fd), &byte, 1) == 1)
        EQUAL(write(FD(fd), &byte, 1), 1);
    return NULL;
}

static void *ask(void *fd)
{
    for (int i = 0; i < 300; i++) {
        say(FD(fd), "?");
        char byte;
        EQUAL(read(FD(fd), &byte, 1), 1);
        if (i % 50 == 0)
            sleep_ms(25);
    }
    OK(close(FD(fd)));
    return NULL;
}

CASE(many_sleeping_threads, 0)
{
    pthread_t threads[12];
    for (int i = 0; i < 12; i += 2) {
        pair p = new_pair();
        threads[i] = spawn(echo_in_thread, p.server);
        threads[i + 1] = spawn(ask, p.client);
    }
    for (int i = 0; i < 12; i++)
        join(threads[i]);
}
