/* epoll: levels, edges, one-shots, nesting and changes of state. */
#include "harness.h"

static int control(int set, int operation, int fd, unsigned events)
{
    return epoll_ctl(set, operation, fd, &(struct epoll_event){events, {.u64 = 1000 + fd}});
}

static int watching(int fd, unsigned events)
{
    int set = epoll_create1(0);
    OK(control(set, EPOLL_CTL_ADD, fd, events));
    return set;
}

/* The one event that comes, which must be for `fd`. */
static unsigned next(int set, int fd)
{
    struct epoll_event events[4];
    EQUAL(epoll_wait(set, events, 4, PATIENCE_MS), 1);
    EQUAL(events[0].data.u64, 1000 + fd);
    return events[0].events;
}

static bool is_quiet(int set)
{
    struct epoll_event event;
    return epoll_wait(set, &event, 1, 30) == 0;
}

CASE(epoll_level, 0)
{
    pair p = new_pair();
    int set = watching(p.server, EPOLLIN | EPOLLRDHUP);
    CHECK(is_quiet(set));
    say(p.client, "ab");
    EQUAL(next(set, p.server), EPOLLIN);
    hear(p.server, "a");
    EQUAL(next(set, p.server), EPOLLIN);
    hear(p.server, "b");
    CHECK(is_quiet(set));
    OK(shutdown(p.client, SHUT_WR));
    EQUAL(next(set, p.server), EPOLLIN | EPOLLRDHUP);
    OK(control(set, EPOLL_CTL_MOD, p.server, 0));
    CHECK(is_quiet(set));
    OK(shutdown(p.server, SHUT_WR));
    EQUAL(next(set, p.server), EPOLLHUP);
    OK(close(p.server));
    CHECK(is_quiet(set));
}

CASE(epoll_edge, 0)
{
    pair p = new_pair();
    int set = watching(p.client, EPOLLIN | EPOLLOUT | EPOLLET);
    EQUAL(next(set, p.client), EPOLLOUT);
    CHECK(is_quiet(set));
    for (int i = 0; i < 2; i++) {
        say(p.server, "x");
        EQUAL(next(set, p.client), EPOLLIN | EPOLLOUT);
        CHECK(is_quiet(set));
    }
    hear(p.client, "xx");
    size_t total = fill(p.client);
    CHECK(is_quiet(set));
    expect_pattern(p.server, 0, total);
    EQUAL(next(set, p.client), EPOLLOUT);
}

CASE(a_shutdown_or_a_low_water_mark_repeats_the_edge_of_unread_bytes, 0)
{
    pair p = new_pair();
    int set = watching(p.client, EPOLLIN | EPOLLET);
    say(p.server, "x");
    EQUAL(next(set, p.client), EPOLLIN);
    OK(setsockopt(p.client, SOL_SOCKET, SO_RCVLOWAT, &(int){1}, sizeof(int)));
    EQUAL(next(set, p.client), EPOLLIN);
    OK(shutdown(p.client, SHUT_WR));
    EQUAL(next(set, p.client), EPOLLIN);
}

CASE(epoll_one_shot, 0)
{
    pair p = new_pair();
    int set = watching(p.server, EPOLLIN | EPOLLONESHOT);
    say(p.client, "a");
    EQUAL(next(set, p.server), EPOLLIN);
    OK(close(p.client));
    await(p.server, POLLRDHUP);
    CHECK(is_quiet(set));
    OK(control(set, EPOLL_CTL_MOD, p.server, EPOLLRDHUP | EPOLLONESHOT));
    EQUAL(next(set, p.server), EPOLLRDHUP);
    CHECK(is_quiet(set));
}

CASE(epoll_control_errors, 0)
{
    pair p = new_pair();
    int set = watching(p.server, EPOLLIN);
    struct epoll_event event;
    volatile int none = 0;
    FAILS(control(set, EPOLL_CTL_ADD, p.server, EPOLLIN), EEXIST);
    FAILS(control(set, EPOLL_CTL_MOD, p.client, EPOLLIN), ENOENT);
    FAILS(control(set, EPOLL_CTL_DEL, p.client, 0), ENOENT);
    FAILS(control(set, EPOLL_CTL_MOD, p.server, EPOLLIN | EPOLLEXCLUSIVE), EINVAL);
    FAILS(control(set, EPOLL_CTL_ADD, set, EPOLLIN), EINVAL);
    FAILS(control(p.client, EPOLL_CTL_ADD, p.server, EPOLLIN), EINVAL);
    FAILS(control(999, EPOLL_CTL_ADD, p.server, EPOLLIN), EBADF);
    FAILS(epoll_ctl(set, EPOLL_CTL_ADD, p.client, NULL), EFAULT);
    FAILS(epoll_wait(set, &event, none, 0), EINVAL);
    OK(epoll_ctl(set, EPOLL_CTL_DEL, p.server, NULL));
    say(p.client, "x");
    await(p.server, POLLIN);
    CHECK(is_quiet(set));
}

CASE(epoll_added_before_connect_and_listen, 0)
{
    int listener = new_socket(), client = new_socket();
    int accepting = watching(listener, EPOLLIN), connecting = watching(client, EPOLLOUT | EPOLLET);
    OK(bind(listener, &host.any, size_of(&host)));
    OK(listen(listener, 4));
    CHECK(is_quiet(accepting));
    set_nonblocking(client);
    FAILS(connect_to(client, local_name(listener)), EINPROGRESS);
    OK(control(connecting, EPOLL_CTL_MOD, client, EPOLLIN | EPOLLOUT | EPOLLET));
    EQUAL(next(connecting, client), EPOLLOUT);
    EQUAL(next(accepting, listener), EPOLLIN);
    EQUAL(next(accepting, listener), EPOLLIN);
    CHECK(accept(listener, NULL, NULL) >= 0 && is_quiet(accepting));
}

CASE(epoll_starves_neither_kind, 0)
{
    pair a = new_pair(), b = new_pair();
    int ends[2], seen[100] = {0}, set = watching(a.client, EPOLLOUT);
    OK(pipe(ends));
    OK(control(set, EPOLL_CTL_ADD, b.client, EPOLLOUT));
    OK(control(set, EPOLL_CTL_ADD, ends[1], EPOLLOUT));
    struct epoll_event events[8];
    EQUAL(epoll_wait(set, events, 8, 0), 3);
    for (int i = 0; i < 12; i++) {
        EQUAL(epoll_wait(set, events, 1, 0), 1);
        seen[events[0].data.u64 - 1000]++;
    }
    CHECK(seen[a.client] >= 2 && seen[b.client] >= 2 && seen[ends[1]] >= 2);
}

static _Atomic int expected;

static void *wait_in(void *set)
{
    struct epoll_event event;
    EQUAL(epoll_wait(FD(set), &event, 1, PATIENCE_MS), 1);
    CHECK(event.events == EPOLLIN && event.data.u64 == 1000U + expected);
    return NULL;
}

CASE(epoll_added_to_while_a_thread_waits, 0)
{
    int set = epoll_create1(0);
    pthread_t waiter = spawn(wait_in, set);
    await_asleep(waiter);
    pair p = new_pair();
    int copy = fcntl(set, F_DUPFD, 0);
    OK(control(copy, EPOLL_CTL_ADD, expected = p.server, EPOLLIN));
    OK(close(copy));
    say(p.client, "x");
    join(waiter);
}

CASE(epoll_nested_and_polled, 0)
{
    pair p = new_pair();
    int inner = watching(p.server, EPOLLIN), outer = watching(inner, EPOLLIN);
    FAILS(control(inner, EPOLL_CTL_ADD, outer, EPOLLIN), ELOOP);
    CHECK(is_quiet(outer));
    expected = inner;
    pthread_t waiter = spawn(wait_in, outer);
    await_asleep(waiter);
    say(p.client, "x");
    join(waiter);
    EQUAL(events_now(inner), POLLIN);
    EQUAL(next(inner, p.server), EPOLLIN);
    hear(p.server, "x");
    CHECK(is_quiet(outer) && !events_now(inner));
}

CASE(epoll_among_many_idle_connections, 0)
{
    enum { COUNT = 40 };
    pair pairs[COUNT];
    int set = epoll_create1(0);
    for (int i = 0; i < COUNT; i++)
        OK(control(set, EPOLL_CTL_ADD, (pairs[i] = new_pair()).server, EPOLLIN));
    for (int i = 0; i < 3 * COUNT; i++) {
        pair p = pairs[i * 7 % COUNT];
        say(p.client, "x");
        EQUAL(next(set, p.server), EPOLLIN);
        hear(p.server, "x");
    }
}
