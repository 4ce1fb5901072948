/* SOL_RDMA, and what else only RDMA has. */
#include "harness.h"

#include <infiniband/ib.h>
#include <endian.h>
#include <infiniband/sa.h>

typedef struct ibv_path_data path;

static int get_route(int fd, void *into, socklen_t len)
{
    return getsockopt(fd, SOL_RDMA, RDMA_ROUTE, into, &len) ? -1 : (int)len;
}

static int set_route(int fd, const void *route, socklen_t len)
{
    return setsockopt(fd, SOL_RDMA, RDMA_ROUTE, route, len);
}

static path route_to_host(void)
{
    path found;
    EQUAL(get_route(new_pair().client, &found, sizeof found), 72);
    return found;
}

CASE(route_on_both_sides, RDMA_ONLY)
{
    pair p = new_pair();
    address gid = host;
    if (host.any.sa_family == AF_INET) {
        gid = parse_address("::ffff:0.0.0.0");
        memcpy(&gid.v6.sin6_addr.s6_addr[12], &host.v4.sin_addr, 4);
    }
    for (int i = 0; i < 2; i++) {
        int fd = i ? p.server : p.client;
        path got[3];
        memset(got, 0xAA, sizeof got);
        socklen_t len = 71;
        FAILS(getsockopt(fd, SOL_RDMA, RDMA_ROUTE, got, &len), EINVAL);
        CHECK(len == 71 && got[0].flags == 0xAAAAAAAA);
        EQUAL(get_route(fd, got, 143), 72);
        EQUAL(get_route(fd, got, sizeof got), 72);
        CHECK(got[0].flags == 0x2B && got[1].flags == 0xAAAAAAAA);
        CHECK(!memcmp(&got->path.dgid, &gid.v6.sin6_addr, 16) && !memcmp(&got->path.sgid, &gid.v6.sin6_addr, 16));
        EQUAL(be32toh(got->path.flowlabel_hoplimit) & 0xFF, 64);
        EQUAL(got->path.pkey, 0xFFFF);
        EQUAL(128 << (got->path.mtu & 0x3F), get_int(fd, IPPROTO_TCP, TCP_MAXSEG));
        FAILS(set_route(fd, got, 72), EINVAL);
    }
}

CASE(no_route_without_a_connection, RDMA_ONLY | NO_DATA)
{
    path got;
    EQUAL(get_route(new_socket(), &got, sizeof got), 0);
    EQUAL(get_route(new_listener(), &got, sizeof got), 0);
    FAILS(get_route(new_socket(), &got, 71), EINVAL);
}

CASE(a_set_route_reads_back_and_is_used, RDMA_ONLY)
{
    path given[3], got[4];
    given[0] = given[1] = given[2] = route_to_host();
    given[0].flags = IBV_PATH_FLAG_ALTERNATE;
    given[0].path.service_id = htobe64(0x0102030405060708);
    given[1].path.mtu = 0x80 | 2;
    given[1].path.tclass = 0x28;
    given[1].path.flowlabel_hoplimit = htobe32(0xABCDE << 8 | 9);
    given[2].path.mtu = 0x80 | 1;

    int listener = new_listener(), client = new_socket();
    OK(set_route(client, given, 72 * 2));
    OK(set_route(client, given, sizeof given));
    for (int count = 1; count <= 3; count++) {
        memset(got, 0, sizeof got);
        EQUAL(get_route(client, got, 72 * count + 71), 72 * count);
        CHECK(!memcmp(got, given, 72 * count) && !got[count].flags);
    }
    OK(connect_to(client, local_name(listener)));
    int server = accept(listener, NULL, NULL);
    EQUAL(get_route(client, got, sizeof got), 72);
    OK(memcmp(got, &given[1], 72));
    /* The other side learns its path from the request on the wire. */
    EQUAL(get_route(server, got, sizeof got), 72);
    CHECK(got->path.mtu == (0x80 | 2) && got->path.tclass == 0x28);
    EQUAL(be32toh(got->path.flowlabel_hoplimit) >> 8, 0xABCDE);
    send_pattern(client, 0, 20000);
    expect_pattern(server, 0, 20000);
}

CASE(a_bad_route_is_refused_when_set, RDMA_ONLY)
{
    path good = route_to_host(), bad[2] = {good, good}, got;
    int fd = new_socket();
    OK(set_route(fd, &good, 72));
    FAILS(set_route(fd, bad, 0), EINVAL);
    FAILS(set_route(fd, bad, 100), EINVAL);
    FAILS(set_route(fd, NULL, 72), EFAULT);
    bad[0].flags = 0x2F;
    FAILS(set_route(fd, &bad[0], 72), EINVAL);
    bad[1].path.mtu = 0x80;
    FAILS(set_route(fd, &bad[1], 72), EINVAL);
    CHECK(get_route(fd, &got, 72) == 72 && !memcmp(&got, &good, 72));
}

CASE(queue_sizes, RDMA_ONLY)
{
    int listener = new_listener(), client = new_socket();
    EQUAL(get_int(client, SOL_RDMA, RDMA_SQSIZE), 384);
    EQUAL(get_int(client, SOL_RDMA, RDMA_RQSIZE), 384);
    EQUAL(get_int(client, SOL_RDMA, RDMA_INLINE), 64);
    int iomap[][2] = {{0, 0}, {128, 128}, {255, 128}, {600, 512}, {65000, 32512}};
    for (int i = 0; i < 5; i++) {
        set_int(client, SOL_RDMA, RDMA_IOMAPSIZE, iomap[i][0]);
        EQUAL(get_int(client, SOL_RDMA, RDMA_IOMAPSIZE), iomap[i][1]);
    }
    FAILS(setsockopt(client, SOL_RDMA, 99, &(int){1}, 4), ENOPROTOOPT);
    FAILS(setsockopt(client, SOL_RDMA, RDMA_SQSIZE, "", 1), EINVAL);
    set_int(client, SOL_RDMA, RDMA_SQSIZE, 1);
    set_int(client, SOL_RDMA, RDMA_INLINE, 0);
    set_int(client, SOL_RDMA, RDMA_RQSIZE, 100000);
    EQUAL(get_int(client, SOL_RDMA, RDMA_RQSIZE), 65534);
    set_int(listener, SOL_RDMA, RDMA_RQSIZE, 20);
    set_int(listener, SOL_RDMA, RDMA_INLINE, 60000);
    OK(connect_to(client, local_name(listener)));
    int server = accept(listener, NULL, NULL);
    EQUAL(get_int(client, SOL_RDMA, RDMA_SQSIZE), 16);
    EQUAL(get_int(server, SOL_RDMA, RDMA_RQSIZE), 20);
    CHECK(get_int(server, SOL_RDMA, RDMA_INLINE) < 60000);
    FAILS(setsockopt(client, SOL_RDMA, RDMA_SQSIZE, &(int){64}, 4), EINVAL);
    for (int i = 0; i < 200; i++)
        send_pattern(client, i * 300, 300);
    expect_pattern(server, 0, 60000);
}

CASE(keepalive_probes_an_idle_connection, RDMA_ONLY)
{
    pair p = new_pair();
    sleep_ms(scaled(200));
    long before = rdma_messages();
    sleep_ms(1200);
    EQUAL(rdma_messages(), before);
    set_int(p.client, IPPROTO_TCP, TCP_KEEPIDLE, 1);
    set_int(p.client, SOL_SOCKET, SO_KEEPALIVE, 1);
    for (double end = now_ms() + PATIENCE_MS; rdma_messages() < before + 4;)
        CHECK(now_ms() < end);
    EQUAL(events_now(p.server), POLLOUT);
}

static long pinned_kib(void)
{
    return number_in("/proc/self/status", "VmPin: %ld");
}

CASE(pinned_memory_starts_small_and_is_reused, RDMA_ONLY)
{
    pair p = new_pair();
    EQUAL(pinned_kib(), 2 * (on_sdp ? 44 : 28));
    size_t total = fill(p.client);
    CHECK(total > 512 << 10 && pinned_kib() > 512 && pinned_kib() < 1500);
    expect_pattern(p.server, 0, total);
    for (int i = 0; i < 30; i++) {
        CHECK(!close(p.client) && !close(p.server));
        sleep_ms(30);
        p = new_pair();
    }
    CHECK(pinned_kib() < (on_sdp ? 750 : 400));
}

#ifdef USE_RSOCKETS
CASE(what_the_api_does_not_support, RDMA_ONLY | NO_DATA)
{
    FAILS(rsocket(AF_INET, SOCK_RAW, 0), ENOTSUP);
    FAILS(rsocket(AF_UNIX, SOCK_STREAM, 0), ENOTSUP);
    FAILS(riounmap(0, "", 1), EBADF);
}

CASE(sdp_is_an_option_with_ports_of_its_own, RDMA_ONLY)
{
    int plain = new_listener(), listener = new_socket(), client = new_socket(), stranger = new_socket();
    address at = local_name(plain);
    FAILS(setsockopt(client, SOL_RDMA, RSOCK_PROTOCOL, &(int){2}, 4), EINVAL);
    FAILS(setsockopt(plain, SOL_RDMA, RSOCK_PROTOCOL, &(int){RSOCK_PROTOCOL_SDP}, 4), EINVAL);
    for (int *fd = (int[]){listener, client, stranger, -1}; *fd >= 0; fd++)
        set_int(*fd, SOL_RDMA, RSOCK_PROTOCOL, RSOCK_PROTOCOL_SDP);
    FAILS(connect_to(stranger, at), ECONNREFUSED);
    CHECK(!bind(listener, &at.any, size_of(&at)) && !listen(listener, 1) && !connect_to(client, at));
    int server = accept(listener, NULL, NULL);
    EQUAL(get_int(server, SOL_RDMA, RSOCK_PROTOCOL), RSOCK_PROTOCOL_SDP);
    FAILS(riomap(server, &at, 1, PROT_NONE, 0, 0), EOPNOTSUPP);
    say(client, "sdp");
    hear(server, "sdp");
}

/* RoCE lets an AF_IB socket bind the wildcard and listen, and no more. */
CASE(ib_addresses_reach_the_kernel, RDMA_ONLY | NO_DATA)
{
    struct sockaddr_ib any = {.sib_family = AF_IB, .sib_pkey = 0xFFFF, .sib_sid = htobe64(0x01060000 | 7777)}, name;
    socklen_t len = sizeof name;
    int listener = rsocket(AF_IB, SOCK_STREAM, 0), client = rsocket(AF_IB, SOCK_STREAM, 0);
    CHECK(!bind(listener, (void *)&any, sizeof any) && !listen(listener, 1) && !getsockname(listener, (void *)&name, &len));
    CHECK(len == sizeof name && name.sib_family == AF_IB && name.sib_sid == any.sib_sid);
    FAILS(connect_to(client, host), EAFNOSUPPORT);
    any.sib_addr.sib_raw[0] = 0xFE, any.sib_addr.sib_raw[15] = 9;
    CHECK(connect(client, (void *)&any, sizeof any) < 0 && errno != EAFNOSUPPORT && errno != EINVAL);
}
#endif
