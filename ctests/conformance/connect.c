/* Binding, listening, connecting and accepting. */
#include "harness.h"

CASE(unconnected_socket, NO_DATA)
{
    int fd = new_socket();
    char byte;
    address a;
    socklen_t len = sizeof a;
    FAILS(recv(fd, &byte, 1, 0), ENOTCONN);
    FAILS(send(fd, "x", 1, MSG_NOSIGNAL), EPIPE);
    FAILS(getpeername(fd, &a.any, &len), ENOTCONN);
    FAILS(accept(fd, NULL, NULL), EINVAL);
    FAILS(connect(fd, &host.any, 4), EINVAL);
    EQUAL(events_now(fd), POLLOUT | POLLHUP);
    EQUAL(get_int(fd, SOL_SOCKET, SO_TYPE), SOCK_STREAM);
    FAILS(shutdown(fd, SHUT_RDWR), ENOTCONN);
    OK(close(fd));
    FAILS(close(fd), EBADF);
    FAILS(recv(fd, &byte, 1, 0), EBADF);
}

CASE(listening_socket, NO_DATA)
{
    int listener = new_listener(), other = new_socket();
    address a = local_name(listener);
    char byte;
    CHECK(port_of(&a) && same_address(with_port(a, 0), host));
    EQUAL(get_int(listener, SOL_SOCKET, SO_ACCEPTCONN), 1);
    EQUAL(events_now(listener), 0);
    OK(listen(listener, 5));
    FAILS(recv(listener, &byte, 1, 0), ENOTCONN);
    FAILS(connect_to(listener, a), EISCONN);
    FAILS(bind(listener, &host.any, size_of(&host)), EINVAL);
    FAILS(bind(other, &a.any, size_of(&a)), EADDRINUSE);
    set_timeout(listener, SO_RCVTIMEO, 50);
    FAILS(accept(listener, NULL, NULL), EAGAIN);
    OK(close(listener));
    OK(close(listener_at(a, 1)));
}

/* Or the kernel could choose it for a listener, which could then not have it over RDMA. */
CASE(a_clients_port_is_taken, 0)
{
    pair p = new_pair();
    address a = local_name(p.client);
    say(p.client, "x");
    hear(p.server, "x");
    FAILS(bind(new_socket(), &a.any, size_of(&a)), EADDRINUSE);
}

CASE(foreign_address_cannot_be_bound, NO_DATA)
{
    address foreign = parse_address("198.51.100.7");
    FAILS(bind(socket(AF_INET, SOCK_STREAM, 0), &foreign.any, size_of(&foreign)), EADDRNOTAVAIL);
}

CASE(connect_finishes_before_accept, 0)
{
    int listener = new_listener();
    set_nonblocking(listener);
    FAILS(accept(listener, NULL, NULL), EAGAIN);
    int client = dial(listener);
    say(client, "early");
    EQUAL(await(listener, POLLIN), POLLIN);
    address peer = {0};
    socklen_t len = sizeof peer;
    int server = accept(listener, &peer.any, &len);
    EQUAL(len, size_of(&host));
    EQUAL(fcntl(server, F_GETFL) & O_NONBLOCK, 0);
    CHECK(same_address(peer, local_name(client)) && same_address(peer, peer_name(server)));
    CHECK(same_address(local_name(server), local_name(listener)));
    CHECK(same_address(peer_name(client), local_name(listener)));
    EQUAL(events_now(listener), 0);
    hear(server, "early");
    FAILS(connect_to(client, local_name(listener)), EISCONN);
    FAILS(connect_to(server, peer), EISCONN);
    FAILS(listen(client, 1), EINVAL);
}

CASE(short_name_buffer, 0)
{
    pair p = new_pair();
    unsigned char bytes[8] = {[4] = 0xAA};
    socklen_t len = 4;
    OK(getpeername(p.client, (struct sockaddr *)bytes, &len));
    EQUAL(len, size_of(&host));
    EQUAL(bytes[4], 0xAA);
}

CASE(nonblocking_connect_goes_on_while_the_program_sleeps, 0)
{
    int listener = new_listener(), client = socket(host.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    FAILS(connect_to(client, local_name(listener)), EINPROGRESS);
    address early = local_name(client);
    int server = accept(listener, NULL, NULL);
    CHECK(same_address(early, peer_name(server)));
    EQUAL(await(client, POLLOUT), POLLOUT);
    EQUAL(get_int(client, SOL_SOCKET, SO_ERROR), 0);
    OK(connect_to(client, local_name(listener)));
    FAILS(connect_to(client, local_name(listener)), EISCONN);
    say(server, "hello");
    hear(client, "hello");
}

/* Without --strict a refusal is followed by a TCP connect, which fallback.c covers. */
static bool would_fall_back(void)
{
#ifdef USE_RSOCKETS
    return false;
#else
    return on_rdma && !getenv("RSOCK_STRICT");
#endif
}

CASE(refused_then_retried, 0)
{
    address a = unused_port();
    int client = new_socket(), eager = new_socket();
    if (!would_fall_back()) {
        FAILS(connect_to(client, a), ECONNREFUSED);
        set_nonblocking(eager);
        FAILS(connect_to(eager, a), EINPROGRESS);
        EQUAL(await(eager, POLLOUT), POLLIN | POLLOUT | POLLRDHUP | POLLHUP | POLLERR);
        EQUAL(get_int(eager, SOL_SOCKET, SO_ERROR), ECONNREFUSED);
        EQUAL(get_int(eager, SOL_SOCKET, SO_ERROR), 0);
        EQUAL(events_now(eager), POLLIN | POLLOUT | POLLRDHUP | POLLHUP);
        FAILS(send(eager, "x", 1, MSG_NOSIGNAL), EPIPE);
        FAILS(connect_to(eager, a), ECONNABORTED);
    }
    int listener = listener_at(a, 1);
    OK(connect_to(client, a));
    say(client, "at last");
    hear(accept(listener, NULL, NULL), "at last");
}

CASE(bound_client, 0)
{
    int listener = new_listener(), client = new_socket();
    address from = unused_port();
    OK(bind(client, &from.any, size_of(&from)));
    OK(connect_to(client, local_name(listener)));
    CHECK(same_address(peer_name(accept(listener, NULL, NULL)), from));
    CHECK(same_address(local_name(client), from));
}

CASE(dual_stack, 0)
{
    int listener = listener_at(parse_address("::"), 4);
    address any = local_name(listener), mapped = parse_address("::ffff:0.0.0.0");
    memcpy(&mapped.v6.sin6_addr.s6_addr[12], &host_v4.v4.sin_addr, 4);
    mapped = with_port(mapped, port_of(&any));
    int v4 = socket(AF_INET, SOCK_STREAM, 0), v6 = socket(AF_INET6, SOCK_STREAM, 0);
    OK(connect_to(v4, with_port(host_v4, port_of(&any))));
    CHECK(same_address(local_name(accept(listener, NULL, NULL)), mapped));
    OK(connect_to(v6, mapped));
    CHECK(same_address(peer_name(v6), mapped));
    CHECK(same_address(peer_name(accept(listener, NULL, NULL)), local_name(v6)));
}

CASE(one_port_for_each_family, 0)
{
    int v4 = listener_at(parse_address("0.0.0.0"), 4), v6 = socket(AF_INET6, SOCK_STREAM, 0);
    address a = local_name(v4), any = with_port(parse_address("::"), port_of(&a));
    set_int(v6, IPPROTO_IPV6, IPV6_V6ONLY, 1);
    OK(bind(v6, &any.any, size_of(&any)));
    OK(listen(v6, 4));
    OK(connect_to(socket(AF_INET, SOCK_STREAM, 0), with_port(host_v4, port_of(&a))));
    await(v4, POLLIN);
    EQUAL(events_now(v6), 0);
}

CASE(accepted_socket_inherits_options, 0)
{
    int listener = new_listener();
    char byte;
    set_int(listener, IPPROTO_TCP, TCP_NODELAY, 1);
    set_int(listener, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_timeout(listener, SO_RCVTIMEO, 300);
    int client = dial(listener);
    await(listener, POLLIN);
    int server = accept(listener, NULL, NULL);
    EQUAL(get_int(server, IPPROTO_TCP, TCP_NODELAY), 1);
    EQUAL(get_int(server, SOL_SOCKET, SO_KEEPALIVE), 1);
    EQUAL(get_int(client, IPPROTO_TCP, TCP_NODELAY), 0);
    FAILS(read(server, &byte, 1), EAGAIN);
}

CASE(more_clients_than_the_backlog, 0)
{
    enum { COUNT = 6 };
    int listener = listener_at(host, 2), clients[COUNT];
    for (int i = 0; i < COUNT; i++) {
        set_nonblocking(clients[i] = new_socket());
        FAILS(connect_to(clients[i], local_name(listener)), EINPROGRESS);
    }
    for (int i = 0; i < COUNT; i++)
        say(accept(listener, NULL, NULL), "served");
    for (int i = 0; i < COUNT; i++)
        hear(clients[i], "served");
}

CASE(closing_a_listener_resets_its_queue, 0)
{
    int listener = new_listener(), client = dial(listener);
    char byte;
    await(listener, POLLIN);
    OK(close(listener));
    FAILS(read(client, &byte, 1), ECONNRESET);
}

static void *accept_fails(void *listener)
{
    FAILS(accept(FD(listener), NULL, NULL), EINVAL);
    return NULL;
}

CASE(shutdown_wakes_accept, NO_DATA)
{
    int listener = new_listener();
    pthread_t thread = spawn(accept_fails, listener);
    await_asleep(thread);
    OK(shutdown(listener, SHUT_RDWR));
    join(thread);
}

CASE(connect_given_up, 0)
{
    int listener = new_listener();
    for (int i = 0; i < 20; i++) {
        int fd = new_socket();
        set_nonblocking(fd);
        FAILS(connect_to(fd, local_name(listener)), EINPROGRESS);
        sleep_ms(i);
        OK(close(fd));
    }
    say(dial(listener), "!");
    for (char byte = 0; byte != '!';) {
        int server = accept(listener, NULL, NULL);
        CHECK(read(server, &byte, 1) >= 0 || errno == ECONNRESET);
        OK(close(server));
    }
}

static void *churn(void *unused)
{
    for (int i = 0; i < 15; i++) {
        pair p = new_pair();
        say(p.client, "ping");
        hear(p.server, "ping");
        OK(close(p.client));
        OK(close(p.server));
    }
    return unused;
}

CASE(threads_connect_and_close_without_leaks, 0)
{
    int before = 0;
    for (int round = 0; round < 2; round++) {
        pthread_t threads[4];
        before = count_descriptors();
        for (int i = 0; i < 4; i++)
            threads[i] = spawn(churn, 0);
        for (int i = 0; i < 4; i++)
            join(threads[i]);
    }
    /* An RDMA lane holds a closed socket until the peer has answered. */
    for (double end = now_ms() + PATIENCE_MS; count_descriptors() > before && now_ms() < end;)
        sleep_ms(100);
    CHECK(count_descriptors() <= before);
}

CASE(connection_information, 0)
{
    pair p = new_pair();
    struct tcp_info info;
    char name[16] = "";
    socklen_t len = sizeof info;
    OK(getsockopt(p.client, IPPROTO_TCP, TCP_INFO, &info, &len));
    EQUAL(len, sizeof info);
    EQUAL(info.tcpi_state, TCP_ESTABLISHED);
    CHECK(info.tcpi_snd_mss >= 256 && info.tcpi_snd_cwnd > 0);
    CHECK(get_int(p.server, IPPROTO_TCP, TCP_MAXSEG) >= 256);
    len = sizeof name;
    OK(getsockopt(p.client, IPPROTO_TCP, TCP_CONGESTION, name, &len));
    OK(setsockopt(p.client, IPPROTO_TCP, TCP_CONGESTION, name, strlen(name)));
    FAILS(getsockopt(p.client, SOL_SOCKET, 9999, name, &len), ENOPROTOOPT);
    FAILS(setsockopt(p.client, SOL_SOCKET, SO_KEEPALIVE, name, 1), EINVAL);
}
