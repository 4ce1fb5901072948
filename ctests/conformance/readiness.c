/* poll and select, over sockets and the kernel's descriptors together. */
#include "harness.h"

#include <sys/resource.h>
#include <time.h>

static void *say_later(void *fd)
{
    sleep_ms(150);
    say(FD(fd), "x");
    return NULL;
}

CASE(poll_wakes_for_either_kind, 0)
{
    pair p = new_pair();
    int ends[2];
    char byte;
    OK(pipe(ends));
    struct pollfd fds[] = {{p.server, POLLIN, 0}, {-1, POLLIN, 7}, {ends[0], POLLIN, 0}, {999, POLLIN, 0}};
    double start = now_ms();
    EQUAL(poll(fds, 3, 100), 0);
    CHECK(now_ms() - start >= 100);
    for (int i = 0; i < 3; i += 2) {
        pthread_t writer = spawn(say_later, i ? ends[1] : p.client);
        EQUAL(poll(fds, 3, -1), 1);
        CHECK(fds[i].revents == POLLIN && !fds[1].revents && !fds[2 - i].revents);
        EQUAL(read(fds[i].fd, &byte, 1), 1);
        join(writer);
    }
    EQUAL(poll(fds, 4, -1), 1);
    EQUAL(fds[3].revents, POLLNVAL);
}

static void *await_writable(void *fd)
{
    await(FD(fd), POLLOUT);
    return NULL;
}

static void *await_readable(void *fd)
{
    await(FD(fd), POLLIN);
    return NULL;
}

CASE(two_threads_poll_one_socket, 0)
{
    pair p = new_pair();
    size_t total = fill(p.client);
    pthread_t writer = spawn(await_writable, p.client), reader = spawn(await_readable, p.client);
    expect_pattern(p.server, 0, total);
    join(writer);
    say(p.server, "x");
    join(reader);
}

CASE(select_sets_and_timeout, 0)
{
    pair p = new_pair();
    int ends[2];
    fd_set in, out, except;
    OK(pipe(ends));
    FD_ZERO(&in);
    FD_SET(p.server, &in);
    FD_SET(ends[0], &in);
    fd_set both = in;
    struct timeval time = {0, 50000};
    EQUAL(select(ends[1], &in, NULL, NULL, &time), 0);
    CHECK(!FD_ISSET(p.server, &in) && !time.tv_sec && !time.tv_usec);

    pthread_t writer = spawn(say_later, p.client);
    in = both;
    time.tv_sec = 30;
    EQUAL(select(getdtablesize(), &in, NULL, NULL, &time), 1);
    CHECK(FD_ISSET(p.server, &in) && !FD_ISSET(ends[0], &in) && time.tv_sec < 30);
    join(writer);

    say(ends[1], "x");
    in = out = except = both;
    EQUAL(select(ends[1], &in, &out, &except, NULL), 3);
    CHECK(FD_ISSET(p.server, &out) && !FD_ISSET(ends[0], &out) && !FD_ISSET(p.server, &except));

    /* A hang-up is not an exception. */
    OK(shutdown(p.server, SHUT_RDWR));
    except = both;
    time = (struct timeval){0, 50000};
    EQUAL(select(ends[1], NULL, NULL, &except, &time), 0);

    OK(close(ends[0]));
    in = both;
    FAILS(select(ends[1], &in, NULL, NULL, NULL), EBADF);
}

/* Yields and preemptions do not count: how many there are depends on what else the machine runs. */
static long wake_ups(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw;
}

CASE(an_idle_process_stays_asleep, 0)
{
    pair p = new_pair();
    struct pollfd fd = {p.server, POLLIN, 0};
    for (int i = 0; i < 100; i++)
        send_pattern(p.client, i, 1);
    expect_pattern(p.server, 0, 100);
    /* A writer checks once that its bytes were read. */
    sleep_ms(on_rdma_lane ? 4800 : on_lane ? 2300 : 300);
    /* On a busy machine that check comes late, so the first quiet second counts. */
    long before;
    clock_t used = clock();
    double end = now_ms() + PATIENCE_MS;
    do {
        CHECK(now_ms() < end);
        before = wake_ups();
        sleep_ms(1000);
    } while (wake_ups() - before > 3);
    EQUAL(poll(&fd, 1, 2000), 0);
    /* A ticking thread would add a hundred, and one that never sleeps would use seconds. */
    CHECK(wake_ups() - before <= 40);
    CHECK(clock() - used < CLOCKS_PER_SEC / 2);
}
