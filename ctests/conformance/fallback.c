/* Peers without rsock. They are made with raw system calls, which the preload does not see. */
#include "harness.h"
#include "kernel_tcp.h"

#include <sys/resource.h>

static int plain_socket(void)
{
    return unseen_socket(host.any.sa_family, SOCK_STREAM);
}

static int plain_listener(void)
{
    int fd = plain_socket();
    OK(bind(fd, &host.any, size_of(&host)));
    OK(listen(fd, 8));
    return fd;
}

static size_t route_len(int fd)
{
    char route[144];
    socklen_t len = sizeof route;
    return getsockopt(fd, SOL_RDMA, RDMA_ROUTE, route, &len) ? (size_t)-1 : len;
}

CASE(one_listener_serves_both_kinds, USES_TCP)
{
    int listener = new_listener(), set = epoll_create1(0);
    struct epoll_event events[4] = {{EPOLLIN, {.u64 = 5}}};
    OK(epoll_ctl(set, EPOLL_CTL_ADD, listener, events));
    int clients[] = {plain_socket(), new_socket(), plain_socket(), new_socket()}, over_rdma = 0;
    for (int i = 0; i < 4; i++)
        OK(connect_to(clients[i], local_name(listener)));
    for (int i = 0; i < 4; i++) {
        CHECK(epoll_wait(set, events, 4, PATIENCE_MS) == 1 && events[0].data.u64 == 5);
        int server = accept(listener, NULL, NULL);
        CHECK(!on_rdma || route_len(server) == 0 || route_len(server) == 72);
        over_rdma += route_len(server) == 72;
        say(server, "welcome");
    }
    EQUAL(over_rdma, on_rdma ? 2 : 0);
    EQUAL(epoll_wait(set, events, 4, 30), 0);
    for (int i = 0; i < 4; i++)
        hear(clients[i], "welcome");
}

static void *greet_two(void *listener)
{
    for (int i = 0; i < 2; i++)
        say(accept(FD(listener), NULL, NULL), "hi");
    return NULL;
}

CASE(blocking_accept_wakes_for_both_kinds, USES_TCP)
{
    int listener = new_listener();
    pthread_t threads[] = {spawn(greet_two, listener), spawn(greet_two, listener)};
    for (int i = 0; i < 4; i++) {
        int fd = i % 2 ? new_socket() : plain_socket();
        sleep_ms(50);
        OK(connect_to(fd, local_name(listener)));
        hear(fd, "hi");
    }
    join(threads[0]);
    join(threads[1]);
}

CASE(fall_back_keeps_bind_and_options, USES_TCP | NO_DATA)
{
    int listener = plain_listener(), client = new_socket();
    address from = unused_port();
    set_int(client, IPPROTO_TCP, TCP_KEEPIDLE, 77);
    OK(bind(client, &from.any, size_of(&from)));
    OK(connect_to(client, local_name(listener)));
    int server = accept(listener, NULL, NULL);
    CHECK(same_address(peer_name(server), from));
    EQUAL(get_int(client, IPPROTO_TCP, TCP_KEEPIDLE), 77);
    EQUAL(fcntl(client, F_GETFL) & O_NONBLOCK, 0);
    CHECK(!on_rdma || route_len(client) == 0);
    FAILS(connect_to(client, local_name(listener)), EISCONN);
    say(client, "only this");
    OK(close(client));
    hear(server, "only this");
    EQUAL(read(server, &(char){0}, 1), 0);
}

CASE(fall_back_goes_on_in_the_background, USES_TCP | NO_DATA)
{
    int listener = plain_listener(), client = new_socket(), set = epoll_create1(0);
    struct epoll_event event = {EPOLLIN | EPOLLOUT | EPOLLET, {.u64 = 9}};
    OK(epoll_ctl(set, EPOLL_CTL_ADD, client, &event));
    set_nonblocking(client);
    FAILS(connect_to(client, local_name(listener)), EINPROGRESS);
    address early = local_name(client);
    int server = accept(listener, NULL, NULL);
    CHECK(same_address(peer_name(server), early));
    CHECK(epoll_wait(set, &event, 1, PATIENCE_MS) == 1 && event.events == EPOLLOUT && event.data.u64 == 9);
    EQUAL(get_int(client, SOL_SOCKET, SO_ERROR), 0);
    say(server, "x");
    CHECK(epoll_wait(set, &event, 1, PATIENCE_MS) == 1 && event.events == (EPOLLIN | EPOLLOUT));
    OK(epoll_ctl(set, EPOLL_CTL_DEL, client, NULL));
}

CASE(refused_on_both_paths, USES_TCP | NO_DATA)
{
    int eager = new_socket();
    FAILS(connect_to(new_socket(), unused_port()), ECONNREFUSED);
    set_nonblocking(eager);
    FAILS(connect_to(eager, unused_port()), EINPROGRESS);
    CHECK(await(eager, POLLOUT) & POLLERR);
    EQUAL(get_int(eager, SOL_SOCKET, SO_ERROR), ECONNREFUSED);
    EQUAL(get_int(eager, SOL_SOCKET, SO_ERROR), 0);
}

CASE(loopback_stays_on_tcp, USES_TCP | NO_DATA)
{
    host = parse_address("127.0.0.1");
    pair p = new_pair();
    say(p.client, "local");
    hear(p.server, "local");
}

CASE(no_locked_memory_means_tcp, USES_TCP | NO_DATA)
{
    OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8192, 8192}));
    if (!geteuid())
        OK(setuid(65534));
    int saved = dup(2);
    /* libibverbs warns of the limit. */
    dup2(open("/dev/null", O_WRONLY), 2);
    int listener = new_listener();
    dup2(saved, 2);
    say(dial(listener), "anyway");
    hear(accept(listener, NULL, NULL), "anyway");
}
