/* Calls whose finer points programs rely on: epoll's order, edges and life span, buffers, options and sendfile. */
#include "harness.h"
#include "kernel_tcp.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>

static int set_of(int fd, uint32_t events)
{
    int set = epoll_create1(EPOLL_CLOEXEC);
    OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {.fd = fd}}));
    return set;
}

static int count_events(int set, int ms)
{
    struct epoll_event events[8];
    return epoll_wait(set, events, 8, ms);
}

CASE(epoll_reports_sockets_in_the_order_of_their_bytes, ANCHORED | SHM_ONLY)
{
    enum { COUNT = 4 };
    pair pairs[COUNT];
    struct epoll_event events[COUNT];
    int set = epoll_create1(0), swapped = 0;
    for (int i = 0; i < COUNT; i++) {
        pairs[i] = new_pair();
        OK(epoll_ctl(set, EPOLL_CTL_ADD, pairs[i].server, &(struct epoll_event){EPOLLIN, {.u32 = i}}));
    }
    for (int round = 0; round < 40; round++) {
        OK(count_events(set, 0));
        long on_tcp = 0;
        for (int i = 0; i < COUNT; i++) {
            pair p = pairs[(round + 3 * i) % COUNT];
            on_tcp -= tcp_received(p.server);
            say(p.client, "x");
            on_tcp += tcp_received(p.server);
        }
        /* A busy kernel may deliver a packet after its write has returned. */
        for (int tries = 0; epoll_wait(set, events, COUNT, 0) < COUNT; tries++) {
            CHECK(on_tcp < COUNT && tries < 1000);
            usleep(10000);
        }
        for (int i = 0; i < COUNT; i++) {
            /* Bytes that take different paths, as while the sockets get their lanes one by one, have no order. */
            swapped += on_tcp % COUNT == 0 && (int)events[i].data.u32 != (round + 3 * i) % COUNT;
            hear(pairs[i].server, "x");
        }
    }
    /* The kernel too swaps a few, when it defers a packet. */
    CHECK(swapped <= 8);
}

/* The wait outlasts the 2 s after which unread bytes move to TCP. */
CASE(bytes_that_lie_unread_give_no_second_edge, LANE_ONLY | SHM_ONLY)
{
    pair p = new_pair();
    int set = set_of(p.server, EPOLLIN | EPOLLET);
    long before = tcp_received(p.server);
    OK(count_events(set, 0));
    send_pattern(p.client, 0, 100);
    EQUAL(count_events(set, PATIENCE_MS), 1);
    expect_pattern(p.server, 0, 10);
    for (double end = now_ms() + PATIENCE_MS; tcp_received(p.server) == before;)
        CHECK(count_events(set, 100) == 0 && now_ms() < end);
    OK(count_events(set, 100));
    send_pattern(p.client, 100, 1);
    EQUAL(count_events(set, PATIENCE_MS), 1);
    expect_pattern(p.server, 10, 91);
}

CASE(room_after_a_full_socket_is_an_edge_for_a_new_item, ANCHORED | SHM_ONLY)
{
    pair p = new_pair();
    set_nonblocking(p.client);
    size_t sent = fill(p.client);
    int set = set_of(p.client, EPOLLOUT | EPOLLET);
    OK(count_events(set, 0));
    expect_pattern(p.server, 0, sent);
    EQUAL(count_events(set, PATIENCE_MS), 1);
}

CASE(an_epoll_item_lasts_as_long_as_its_file, ANCHORED)
{
    pair p = new_pair();
    int set = set_of(p.server, EPOLLIN), copy = dup(p.server);
    OK(count_events(set, 0));
    OK(close(p.server));
    say(p.client, "line");
    EQUAL(count_events(set, PATIENCE_MS), 1);
    hear(copy, "line");
    OK(close(p.client));
    for (int i = 0; i < 3; i++, sleep_ms(30))
        EQUAL(count_events(set, PATIENCE_MS), 1);
    OK(close(copy));
    OK(count_events(set, 0));
}

CASE(a_fired_one_shot_that_a_child_removes_can_be_added_again, ANCHORED)
{
    pair p = new_pair();
    int set = set_of(p.server, EPOLLIN | EPOLLONESHOT), status;
    say(p.client, "x");
    EQUAL(count_events(set, PATIENCE_MS), 1);
    pid_t child = fork();
    if (child == 0)
        _exit(epoll_ctl(set, EPOLL_CTL_DEL, p.server, NULL) != 0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    OK(epoll_ctl(set, EPOLL_CTL_ADD, p.server, &(struct epoll_event){EPOLLIN, {0}}));
    EQUAL(count_events(set, PATIENCE_MS), 1);
}

CASE(a_one_shot_item_fires_once_across_the_return_to_tcp, ANCHORED)
{
    for (int has_fired = 0; has_fired < 2; has_fired++) {
        pair p = new_pair();
        int set = set_of(p.server, EPOLLIN | EPOLLONESHOT);
        say(p.client, "once");
        EQUAL(has_fired ? count_events(set, PATIENCE_MS) : 0, has_fired);
        CHECK(fdopen(p.server, "r"));
        pid_t child = fork();
        if (!child)
            _exit(count_events(set, has_fired ? 50 : PATIENCE_MS));
        expect_exit(child, !has_fired << 8);
        OK(shutdown(p.server, SHUT_RDWR));
        OK(count_events(set, 50));
    }
}

static void send_a_request(int fd)
{
    say(fd, "request");
    pause();
}

CASE(a_closed_socket_is_never_reported_after_a_child_has_run, ANCHORED)
{
    for (int round = 0; round < 3; round++) {
        pid_t peer;
        int fd = pair_with_child(send_a_request, &peer), set = set_of(fd, EPOLLIN);
        pid_t helper = fork();
        if (!helper)
            _exit(0);
        expect_exit(helper, 0);
        EQUAL(count_events(set, PATIENCE_MS), 1);
        OK(close(fd));
        OK(count_events(set, 50));
    }
}

CASE(flags_that_a_child_sets_hold_for_its_parent, ANCHORED)
{
    for (int way = 0; way < 2; way++) {
        pair p = new_pair();
        pid_t child = fork();
        if (!child)
            way ? set_nonblocking(p.server) : set_timeout(p.server, SO_RCVTIMEO, 20), _exit(0);
        expect_exit(child, 0);
        FAILS(read(p.server, &(char){0}, 1), EAGAIN);
        CHECK(!on_lane || takes_lane(p.client, p.server));
    }
}

/* Sends half of a send buffer's worth without EAGAIN, and says whether TCP carried none of it. */
static bool burst_takes_lane(pair p, bool polls)
{
    enum { PIECE = 4096 };
    long before = tcp_received(p.server);
    char piece[PIECE];
    int burst = get_int(p.client, SOL_SOCKET, SO_SNDBUF) / 2 / PIECE * PIECE;
    set_nonblocking(p.client);
    for (int sent = 0; sent < burst; sent += PIECE) {
        copy_pattern(pattern_sent_by(p.client), sent, piece, PIECE);
        CHECK(!polls || events_now(p.client) & POLLOUT);
        EQUAL(write(p.client, piece, PIECE), PIECE);
    }
    bool took_lane = tcp_received(p.server) == before;
    expect_pattern(p.server, 0, burst);
    return took_lane;
}

/* A publisher that drops a subscriber at the first EAGAIN. */
CASE(a_burst_that_fits_the_send_buffer_is_never_refused, ANCHORED)
{
    for (int way = 0; way < (on_rdma_lane ? 2 : 4); way++) {
        /* Under any limit on the address space, a lane cannot grow. */
        bool polls = way % 2, may_grow = way < 2;
        OK(may_grow ? 0 : setrlimit(RLIMIT_AS, &(struct rlimit){1L << 40, 1L << 40}));
        /* A burst that outruns the growth of its link group goes on over TCP. A later one finds the memory there. */
        double end = now_ms() + PATIENCE_MS;
        while (!burst_takes_lane(new_pair(), polls) && on_lane && !on_rdma_lane && may_grow)
            CHECK(now_ms() < end);
    }
}

CASE(a_grown_lane_gives_its_memory_back, LANE_ONLY | SHM_ONLY)
{
    enum { BURST = 1500000 };
    pair p = new_pair();
    long before = number_in("/proc/self/status", "RssShmem: %ld");
    set_nonblocking(p.client);
    send_pattern(p.client, 0, BURST);
    CHECK(number_in("/proc/self/status", "RssShmem: %ld") > before + 1000);
    expect_pattern(p.server, 0, BURST);
    /* Both ends map the ring. */
    for (double end = now_ms() + PATIENCE_MS; number_in("/proc/self/status", "RssShmem: %ld") > before + 700; sleep_ms(100))
        CHECK(now_ms() < end);
    send_pattern(p.client, BURST, BURST);
    expect_pattern(p.server, BURST, BURST);
}

static void read_slowly(int fd)
{
    static char block[65536];
    while (read(fd, block, sizeof block) > 0)
        usleep(100);
}

CASE(a_long_transfer_that_does_not_block_stays_on_the_lane, LANE_ONLY | SHM_ONLY)
{
    static char block[65536];
    pid_t child;
    int fd = pair_with_child(read_slowly, &child);
    long total = 0;
    set_nonblocking(fd);
    while (total < 200 << 20) {
        ssize_t sent = write(fd, block, sizeof block);
        if (sent < 0)
            await(fd, POLLOUT);
        else
            total += sent;
    }
    CHECK(kernel_tcp_counter(fd, KERNEL_BYTES_SENT) < total / 2);
}

/* The C library's `struct tcp_info` ends before the counters of bytes. */
struct info {
    struct tcp_info start;
    uint64_t pacing_rates[2], bytes_acked, bytes_received, others[8], bytes_sent;
};

static struct info info_of(int fd)
{
    struct info info;
    OK(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
    return info;
}

CASE(tcp_info_counts_every_byte_once, ANCHORED)
{
    pair p = new_pair();
    struct info sender = info_of(p.client), reader = info_of(p.server);
    sleep_ms(300);
    double start = now_ms();
    send_pattern(p.client, 0, SENT);
    expect_pattern(p.server, 0, SENT - READ);
    CHECK(info_of(p.client).start.tcpi_last_data_sent <= now_ms() - start + 20);
    CHECK(info_of(p.server).start.tcpi_last_data_recv <= now_ms() - start + 20);
    CHECK(info_of(p.client).start.tcpi_last_data_recv >= 280);
    for (int is_on_tcp = 0; is_on_tcp < 2; is_on_tcp++) {
        EQUAL(recv(p.server, (char[READ]){0}, READ, MSG_PEEK | MSG_WAITALL), READ);
        EQUAL(info_of(p.server).bytes_received - reader.bytes_received, SENT);
        EQUAL(info_of(p.client).bytes_sent - sender.bytes_sent, SENT);
        CHECK(fdopen(p.server, "w"));
    }
}

/* A reply on the lane carries no ACK for the request that went over TCP before it. */
CASE(tcp_info_counts_answered_bytes_as_acknowledged, ANCHORED)
{
    pair p = new_pair();
    for (int i = 0; i < 200; i++) {
        say(p.client, "?"), hear(p.server, "?");
        say(p.server, "!"), hear(p.client, "!");
    }
    say(p.client, "?"), hear(p.server, "?");
    /* Each of the server's bytes has been answered. */
    struct info info = info_of(p.server);
    EQUAL(info.bytes_acked, info.bytes_sent);
    say(p.server, "!"), hear(p.client, "!");
    /* The client's SYN counts as a byte. */
    info = info_of(p.client);
    EQUAL(info.bytes_acked, info.bytes_sent + 1);
}

CASE(time_outs_hold_by_either_number_and_when_negative, 0)
{
    enum { SO_RCVTIMEO_64_BITS = 66 };
    pair p = new_pair();
    OK(setsockopt(p.server, SOL_SOCKET, SO_RCVTIMEO_64_BITS, (long long[]){0, 20000}, 16));
    FAILS(read(p.server, &(char){0}, 1), EAGAIN);
    OK(setsockopt(p.client, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){-1, 0}, sizeof(struct timeval)));
    FAILS(read(p.client, &(char){0}, 1), EAGAIN);
}

/* iperf 2 makes this call. */
CASE(a_time_out_that_is_refused_costs_no_lane, LANE_ONLY)
{
    pid_t child;
    int fd = pair_with_child(echo, &child);
    FAILS(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){-2147, -483648}, sizeof(struct timeval)), EDOM);
    CHECK(echoes_on_lane(fd));
}

CASE(zero_copy_receive_finds_the_bytes, ANCHORED)
{
    pair p = new_pair();
    char copy[8];
    say(p.client, "hello");
    await(p.server, POLLIN);
    /* The C library's version of this structure ends before the copy's fields. */
    struct {
        void *address;
        uint32_t length, skip_hint, unread, error;
        char *copy;
        int32_t copy_len, flags;
    } request = {.address = mmap(NULL, 4096, PROT_READ, MAP_SHARED, p.server, 0), .length = 4096, .copy = copy, .copy_len = 8};
    OK(getsockopt(p.server, IPPROTO_TCP, TCP_ZEROCOPY_RECEIVE, &request, &(socklen_t){sizeof request}));
    EQUAL(request.copy_len, 5);
}

CASE(sendfile_takes_the_sources_that_linux_takes, 0)
{
    enum { LEN = 3 * 4096 };
    pair p = new_pair();
    char path[] = "/var/tmp/rsock-direct.XXXXXX", bytes[LEN];
    int file = mkstemp(path), direct = open(path, O_RDONLY | O_DIRECT), ends[2];
    copy_pattern(pattern_sent_by(p.client), 0, bytes, LEN);
    OK(unlink(path) || pipe(ends));
    EQUAL(write(file, bytes, LEN), LEN);
    /* Not every file system has O_DIRECT. */
    for (off_t offset = 0; offset < LEN;)
        CHECK(sendfile(p.client, direct >= 0 ? direct : file, &offset, LEN) > 0);
    expect_pattern(p.server, 0, LEN);
    FAILS(sendfile(p.client, ends[0], &(off_t){0}, 1), ESPIPE);
}

CASE(discarding_needs_no_buffer, 0)
{
    pair p = new_pair();
    send_pattern(p.client, 0, 7000);
    EQUAL(recv(p.server, NULL, 10, MSG_TRUNC | MSG_WAITALL), 10);
    EQUAL(recv(p.server, NULL, 5000, MSG_TRUNC | MSG_WAITALL), 5000);
    expect_pattern(p.server, 5010, 1990);
}
