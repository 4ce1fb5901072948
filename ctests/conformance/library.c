/* What a program needs of the C API to fit it into threads and event loops of its own. */
#include "harness.h"

#include <sys/syscall.h>

/* Asks the kernel itself, as an event loop that knows nothing of rsock does. */
static bool kernel_finds_readable(int fd, int ms)
{
    struct timespec limit = {ms / 1000, ms % 1000 * 1000000};
    return syscall(SYS_ppoll, &(struct pollfd){fd, POLLIN, 0}, 1, &limit, NULL, 0) == 1;
}

static int set_with(int fd, uint32_t events)
{
    int set = epoll_create1(0);
    OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {.fd = fd}}));
    return set;
}

static void expect_event(int set, int fd, uint32_t events)
{
    struct epoll_event event;
    do
        CHECK(kernel_finds_readable(set, PATIENCE_MS));
    while (!epoll_wait(set, &event, 1, 0));
    CHECK(event.data.fd == fd && event.events == events);
}

static void expect_quiet(int set)
{
    OK(epoll_wait(set, &(struct epoll_event){0}, 1, 0));
    CHECK(!kernel_finds_readable(set, 100));
}

#ifdef USE_RSOCKETS
static void *speak_when_asleep(void *fd)
{
    sleep_ms(50);
    say(FD(fd), "ab");
    return NULL;
}

CASE(the_kernel_can_watch_a_set, 0)
{
    pair p = new_pair();
    int set = set_with(p.server, EPOLLIN), ends[2];
    expect_quiet(set);
    for (int round = 0; round < 3; round++) {
        pthread_t thread = spawn(speak_when_asleep, p.client);
        /* A program may also wait in the library now and then. */
        if (round == 1)
            EQUAL(epoll_wait(set, &(struct epoll_event){0}, 1, PATIENCE_MS), 1);
        expect_event(set, p.server, EPOLLIN);
        hear(p.server, "a");
        CHECK(kernel_finds_readable(set, 0));
        hear(p.server, "b");
        expect_quiet(set);
        join(thread);
    }
    OK(pipe(ends) || epoll_ctl(set, EPOLL_CTL_ADD, ends[0], &(struct epoll_event){EPOLLIN, {.fd = ends[0]}}));
    say(p.client, "c");
    expect_event(set, p.server, EPOLLIN);
    hear(p.server, "c");
    say(ends[1], "d");
    struct epoll_event event;
    CHECK(epoll_wait(set, &event, 1, 0) == 1 && event.data.fd == ends[0]);
}

CASE(a_watched_set_shows_edges_clients_and_room, 0)
{
    int listener = new_listener(), set = set_with(listener, EPOLLIN);
    expect_quiet(set);
    pair p = {.client = dial(listener)};
    expect_event(set, listener, EPOLLIN);
    p.server = accept(listener, NULL, NULL);
    expect_quiet(set);
    reach_lane(p);

    set = set_with(p.server, EPOLLIN | EPOLLET);
    say(p.client, "x");
    expect_event(set, p.server, EPOLLIN);
    expect_quiet(set);
    hear(p.server, "x");

    set_nonblocking(p.client);
    size_t sent = fill(p.client);
    set = set_with(p.client, EPOLLOUT);
    expect_pattern(p.server, 0, sent);
    expect_event(set, p.client, EPOLLOUT);
}

CASE(buffer_sizes_are_those_in_force, RDMA_ONLY)
{
    int listener = new_socket(), client = new_socket();
    EQUAL(get_int(client, SOL_SOCKET, SO_RCVBUF), 1 << 20);
    EQUAL(get_int(client, SOL_SOCKET, SO_SNDBUF), 256 << 10);
    set_int(listener, SOL_SOCKET, SO_RCVBUF, 4 << 20);
    set_int(client, SOL_SOCKET, SO_SNDBUF, 100000);
    OK(bind(listener, &host.any, size_of(&host)) || listen(listener, 1) || connect_to(client, local_name(listener)));
    int server = accept(listener, NULL, NULL);
    say(client, "x");
    hear(server, "x");
    EQUAL(get_int(server, SOL_SOCKET, SO_RCVBUF), 8 << 20);
    /* Once the connection exists, its buffers stay as they are. */
    set_int(client, SOL_SOCKET, SO_SNDBUF, 4 << 20);
    EQUAL(get_int(client, SOL_SOCKET, SO_SNDBUF), 128 << 10);
}
#else
CASE(the_kernel_can_watch_a_set_of_listeners, ANCHORED)
{
    int listener = new_listener(), set = set_with(listener, EPOLLIN);
    dial(listener);
    expect_event(set, listener, EPOLLIN);
    CHECK(accept(listener, NULL, NULL) >= 0);
    expect_quiet(set);
}
#endif

static int bound_with_others(address a)
{
    int fd = new_socket();
    set_int(fd, SOL_SOCKET, SO_REUSEPORT, 1);
    OK(bind(fd, &a.any, size_of(&a)));
    return fd;
}

/* Connects, and returns which listener has the connection. Only one may, or the other's accept would block. */
static int serve_one(struct pollfd *listeners, int count, address a)
{
    int client = new_socket(), which = 0;
    OK(poll(listeners, count, 0) || connect_to(client, a));
    EQUAL(poll(listeners, count, PATIENCE_MS), 1);
    while (!listeners[which].revents)
        which++;
    int server = accept(listeners[which].fd, NULL, NULL);
    say(client, "x");
    hear(server, "x");
    OK(close(client) || close(server));
    return which;
}

CASE(listeners_share_a_port, 0)
{
    struct pollfd listeners[3] = {{bound_with_others(host), POLLIN, 0}};
    address a = local_name(listeners[0].fd);
    listeners[1] = (struct pollfd){bound_with_others(a), POLLIN, 0};
    OK(listen(listeners[1].fd, 8) || listen(listeners[0].fd, 8));
    listeners[2] = (struct pollfd){bound_with_others(a), POLLIN, 0};
    OK(listen(listeners[2].fd, 8));
    FAILS(bind(new_socket(), &a.any, size_of(&a)), EADDRINUSE);
    int served = 0;
    for (int round = 0; round < 200 && served != 7; round++)
        served |= 1 << serve_one(listeners, 3, a);
    EQUAL(served, 7);
    OK(close(listeners[0].fd) || close(listeners[1].fd));
    serve_one(listeners + 2, 1, a);
    OK(close(listeners[2].fd));
    listeners[0].fd = bound_with_others(a);
    OK(listen(listeners[0].fd, 8));
    serve_one(listeners, 1, a);
}
