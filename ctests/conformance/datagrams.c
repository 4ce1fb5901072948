/* Datagram sockets, beside kernel UDP. */
#include "harness.h"
#include "kernel_tcp.h"

#include <sys/syscall.h>

static char buffer[3000];

static int bound_socket(address at)
{
    int fd = socket(at.any.sa_family, SOCK_DGRAM, 0);
    CHECK(fd >= 0 && !bind(fd, &at.any, size_of(&at)));
    set_timeout(fd, SO_RCVTIMEO, PATIENCE_MS);
    return fd;
}

static ssize_t send_to(int fd, address to, const void *data, size_t len)
{
    return sendto(fd, data, len, 0, &to.any, size_of(&to));
}

static long udp_sent(void)
{
    if (host.any.sa_family == AF_INET6)
        return number_in("/proc/net/snmp6", "Udp6OutDatagrams %ld");
    return number_in("/proc/net/snmp", "Udp: %*d %*d %*d %ld");
}

static address name_at_host(int fd)
{
    address own = local_name(fd);
    return with_port(host, port_of(&own));
}

static void pass(int from, int to)
{
    address sender = {0};
    EQUAL(send_to(from, name_at_host(to), "ping", 4), 4);
    EQUAL(recvfrom(to, buffer, sizeof buffer, 0, &sender.any, &(socklen_t){sizeof sender}), 4);
    CHECK(same_address(sender, name_at_host(from)) && !memcmp(buffer, "ping", 4));
}

/* Over RDMA, it goes on until the kernel's UDP counter stands still. */
static pair datagram_pair(void)
{
    pair p = {socket(host.any.sa_family, SOCK_DGRAM, 0), bound_socket(host)};
    for (double end = now_ms() + PATIENCE_MS;;) {
        CHECK(now_ms() < end);
        long before = udp_sent();
        pass(p.client, p.server), pass(p.server, p.client);
        if (!on_rdma || udp_sent() == before)
            return p;
    }
}

CASE(datagrams_keep_their_bounds, NO_DATA | UDP)
{
    pair p = datagram_pair();
    address to = local_name(p.server), from = {0};
    struct iovec parts[] = {{"ab", 2}, {"cdef", 4}}, room[] = {{buffer, 1}, {buffer + 1, 3}};
    struct msghdr out = {&to, size_of(&to), parts, 2, NULL, 0, 0}, in = {&from, sizeof from, room, 2, NULL, 0, 0};
    CHECK(sendmsg(p.client, &out, 0) == 6 && send_to(p.client, to, "", 0) == 0 && send_to(p.client, to, buffer, 2020) == 2020);
    EQUAL(recv(p.server, buffer, 1, MSG_PEEK | MSG_TRUNC), 6);
    CHECK(recvmsg(p.server, &in, 0) == 4 && in.msg_flags == MSG_TRUNC && in.msg_namelen == size_of(&host) && !memcmp(buffer, "abcd", 4));
    EQUAL(recv(p.server, buffer, sizeof buffer, 0), 0);
    EQUAL(read(p.server, buffer, sizeof buffer), 2020);
    FAILS(recv(p.server, buffer, 1, MSG_DONTWAIT), EAGAIN);
    FAILS(send(p.client, "x", 1, 0), EDESTADDRREQ);
    if (on_rdma)
        FAILS(send_to(p.client, to, buffer, 2033), EMSGSIZE);
    set_timeout(p.server, SO_RCVTIMEO, 50);
    FAILS(recv(p.server, buffer, 1, 0), EAGAIN);
}

CASE(a_connected_datagram_socket_hears_only_its_peer, NO_DATA | UDP)
{
    pair p = datagram_pair();
    int stranger = bound_socket(host);
    OK(connect_to(p.client, local_name(p.server)));
    CHECK(same_address(peer_name(p.client), local_name(p.server)) && write(p.client, "hi", 2) == 2 && read(p.server, buffer, 9) == 2);
    EQUAL(send_to(stranger, local_name(p.client), "no", 2), 2);
    pass(p.server, p.client);
    FAILS(recv(p.client, buffer, 1, MSG_DONTWAIT), EAGAIN);
    address gone = local_name(stranger);
    CHECK(!close(stranger) && !connect_to(p.client, gone) && write(p.client, "x", 1) == 1);
    FAILS(read(p.client, buffer, 1), ECONNREFUSED);
}

static void *send_later(void *fd)
{
    sleep_ms(100);
    EQUAL(write(FD(fd), "late", 4), 4);
    return NULL;
}

/* A reply that only names a queue pair must not make the sender look readable. */
CASE(datagram_readiness_is_for_data_alone, NO_DATA | UDP)
{
    for (int is_warm = 0; is_warm < 2; is_warm++) {
        pair p = is_warm ? datagram_pair() : (pair){bound_socket(host), bound_socket(host)};
        struct epoll_event event = {.events = EPOLLIN};
        int set = epoll_create1(0);
        CHECK(!connect_to(p.client, local_name(p.server)) && !epoll_ctl(set, EPOLL_CTL_ADD, p.server, &event));
        for (int uses_epoll = 0; uses_epoll < 2; uses_epoll++) {
            pthread_t sender = spawn(send_later, p.client);
            EQUAL(uses_epoll ? epoll_wait(set, &event, 1, PATIENCE_MS) : await(p.server, POLLIN) == (POLLIN | POLLOUT), 1);
            CHECK(read(p.server, buffer, 9) == 4 && !join(sender));
            sleep_ms(30);
            CHECK(events_now(p.client) == POLLOUT && epoll_wait(set, &event, 1, 0) == 0);
        }
    }
}

CASE(many_destinations_and_strangers_leave_a_socket_working, RDMA_ONLY | NO_DATA | UDP)
{
    pair p = datagram_pair();
    address to = local_name(p.server);
    int plain = unseen_socket(host.any.sa_family, SOCK_DGRAM);
    /* No header, a short one, and one whose queue pair does not exist. */
    unsigned char header[28] = {0x55, 0x55, 0x55, 0x55, size_of(&to) == 16 ? 4 : 6, 7, size_of(&to) == 16 ? 16 : 28, 0, 0xFF, 0xFF, 0xFF, 0xFF};
    for (int len = 0; len <= 28; len += 4)
        EQUAL(syscall(SYS_sendto, plain, header, len, 0, &to, size_of(&to)), len);
    pass(p.client, p.server);
    for (int port = 1; port <= 1500; port++)
        EQUAL(send_to(p.client, with_port(host, port), "x", 1), 1);
    pass(p.client, p.server), pass(p.server, p.client);
}
