/* Link groups on one host: connections that join one, and the memory that they take from it and give back. */
#include "harness.h"

#include <sys/resource.h>

enum { MIB = 1 << 20 };

/* Answers a byte with itself, and a 'B' with 1 MiB of the pattern. */
static pid_t start_server(int listener)
{
    pid_t child = fork();
    for (char request; !child;) {
        int fd = accept(listener, NULL, NULL);
        while (read(fd, &request, 1) == 1) {
            static char reply[MIB];
            size_t len = request == 'B' ? MIB : 1;
            if (len == MIB)
                copy_pattern(pattern_sent_by(fd), 0, reply, len);
            EQUAL(write(fd, len == MIB ? reply : &request, len), len);
        }
        OK(close(fd));
    }
    return child;
}

/* Makes one connection with so many requests, and returns how many of the replies came over TCP. */
static long replies_on_tcp(int listener, int requests)
{
    int fd = dial(listener);
    for (int i = 0; i < requests; i++)
        say(fd, "?"), hear(fd, "?");
    long count = tcp_received(fd);
    OK(close(fd));
    return count;
}

static int count_lines(const char *path, const char *text)
{
    char line[400];
    int count = 0;
    FILE *file = fopen(path, "r");
    while (fgets(line, sizeof line, file))
        count += !!strstr(line, text);
    fclose(file);
    return count;
}

static int group_mappings(void)
{
    return count_lines("/proc/self/maps", "memfd:rsock ");
}

CASE(short_connections_join_a_group_and_leave_nothing_behind, LATE_LANE_ONLY | SHM_ONLY)
{
    int listener = new_listener(), joined = 0;
    start_server(listener);
    /* None of these connections is busy on its own. */
    for (double end = now_ms() + PATIENCE_MS; replies_on_tcp(listener, 12) > 4;)
        CHECK(now_ms() < end);
    int mappings = group_mappings(), descriptors = count_descriptors();
    for (int i = 0; i < 300; i++)
        joined += replies_on_tcp(listener, 12) <= 4;
    CHECK(joined > 200);
    EQUAL(group_mappings(), mappings);
    CHECK(count_descriptors() <= descriptors + 2);
}

CASE(connections_too_short_to_gain_stay_on_tcp, LATE_LANE_ONLY | SHM_ONLY)
{
    int listener = new_listener();
    start_server(listener);
    for (int i = 0; i < 300; i++)
        EQUAL(replies_on_tcp(listener, 3), 3);
    EQUAL(group_mappings(), 0);
}

CASE(the_one_large_reply_of_a_connection_takes_the_lane, LATE_LANE_ONLY | SHM_ONLY)
{
    int listener = new_listener();
    start_server(listener);
    long on_tcp = MIB;
    for (double end = now_ms() + PATIENCE_MS; on_tcp > 8192;) {
        CHECK(now_ms() < end);
        int fd = dial(listener);
        say(fd, "B");
        expect_pattern(fd, 0, MIB);
        on_tcp = tcp_received(fd);
        OK(close(fd));
        forget_patterns();
    }
}

CASE(a_server_that_forks_for_each_short_connection_stops_making_groups, LATE_LANE_ONLY | SHM_ONLY)
{
    int listener = new_listener(), searches[2];
    OK(pipe(searches));
    if (!fork()) {
        signal(SIGCHLD, SIG_IGN);
        for (;;) {
            int fd = accept(listener, NULL, NULL);
            if (!fork()) {
                echo(fd);
                /* Only a search starts the progress thread. */
                say(searches[1], number_in("/proc/self/status", "Threads: %ld") > 1 ? "1" : "0");
                exit(close(fd));
            }
            OK(close(fd));
        }
    }
    int count = 0;
    for (int i = 0; i < 200; i++) {
        char has_searched;
        replies_on_tcp(listener, 20);
        EQUAL(read(searches[0], &has_searched, 1), 1);
        count += has_searched == '1';
    }
    CHECK(count >= 1 && count < 50);
}

static long shared_kib(void)
{
    return number_in("/proc/self/status", "RssShmem: %ld");
}

CASE(memory_is_shared_between_lanes_and_returns_when_they_are_idle, LANE_ONLY | SHM_ONLY)
{
    enum { PAIRS = 40, SIZE = 200000 };
    pair pairs[PAIRS];
    for (int i = 0; i < PAIRS; i++)
        pairs[i] = new_pair();
    long before = shared_kib();
    for (int i = 0; i < PAIRS; i++) {
        long on_tcp = tcp_received(pairs[i].server);
        send_pattern(pairs[i].client, 0, SIZE);
        expect_pattern(pairs[i].server, 0, SIZE);
        EQUAL(tcp_received(pairs[i].server), on_tcp);
    }
    /* This process maps each page twice, once for each end. */
    long busy = shared_kib() - before;
    CHECK(busy >= SIZE / 1024 && busy < 2 * 6 * SIZE / 1024);
    for (double end = now_ms() + PATIENCE_MS; shared_kib() - before > 64; sleep_ms(50))
        CHECK(now_ms() < end);
    for (int i = 0; i < PAIRS; i++)
        CHECK(takes_lane(pairs[i].client, pairs[i].server));
}

CASE(a_group_grows_for_bytes_that_many_lanes_hold_at_once, LANE_ONLY | SHM_ONLY)
{
    enum { PAIRS = 60, SIZE = 100000 };
    pair pairs[PAIRS];
    for (int i = 0; i < PAIRS; i++)
        pairs[i] = new_pair();
    /* The memory grows once both ends have mapped more, so the first tries may overflow to TCP. */
    long on_tcp = 1;
    for (double end = now_ms() + PATIENCE_MS; on_tcp;) {
        CHECK(now_ms() < end);
        on_tcp = 0;
        for (int i = 0; i < PAIRS; i++) {
            on_tcp -= tcp_received(pairs[i].server);
            send_pattern(pairs[i].client, 0, SIZE);
        }
        for (int i = 0; i < PAIRS; i++) {
            expect_pattern(pairs[i].server, 0, SIZE);
            on_tcp += tcp_received(pairs[i].server);
        }
    }
}

CASE(a_full_group_holds_up_no_connection, ANCHORED | SHM_ONLY)
{
    enum { PAIRS = 30, SIZE = 60000 };
    pair pairs[PAIRS];
    int on_tcp = 0;
    /* This leaves room for a group's first 768 KiB, and for no more. */
    OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, MIB}));
    for (int i = 0; i < PAIRS; i++)
        pairs[i] = new_pair();
    for (int i = 0; i < PAIRS; i++) {
        static char bytes[SIZE];
        long before = tcp_received(pairs[i].server);
        copy_pattern(pattern_sent_by(pairs[i].client), 0, bytes, SIZE);
        EQUAL(send(pairs[i].client, bytes, SIZE, MSG_DONTWAIT), SIZE);
        await(pairs[i].server, POLLIN);
        on_tcp += tcp_received(pairs[i].server) > before;
    }
    CHECK(on_lane ? on_tcp > PAIRS / 2 && on_tcp < PAIRS : on_tcp == PAIRS);
    for (int i = 0; i < PAIRS; i++)
        EQUAL(poll(&(struct pollfd){pairs[i].client, POLLOUT, 0}, 1, 0), 1);
    for (int i = PAIRS - 1; i >= 0; i--)
        expect_pattern(pairs[i].server, 0, SIZE);
    for (int i = 0; i < PAIRS; i++)
        reach_lane(pairs[i]);
}

enum { RECORD = 4096, RECORDS = 3000 };

static void send_records(int fd)
{
    static char record[RECORD];
    for (int i = 0; i < RECORDS; i++)
        EQUAL(write(fd, record, RECORD), RECORD);
    hear(fd, "done");
}

CASE(a_write_of_a_page_arrives_whole, LANE_ONLY | SHM_ONLY)
{
    static char got[RECORD];
    pid_t child;
    int fd = pair_with_child(send_records, &child);
    long before = tcp_received(fd);
    /* TCP itself splits a write when its window closes, and a reader that is held up sends the stream there. */
    for (long total = 0, len; total < RECORD * RECORDS; total += len)
        CHECK((len = read(fd, got, RECORD)) == RECORD || (len > 0 && tcp_received(fd) > before));
    say(fd, "done");
    expect_exit(child, 0);
}

CASE(a_reused_port_never_joins_the_old_connection, LANE_ONLY | SHM_ONLY)
{
    int listener = new_listener(), old_server = -1;
    address source = unused_port();
    for (int round = 0; round < 50; round++) {
        char word[20];
        int client = new_socket();
        set_int(client, SOL_SOCKET, SO_REUSEADDR, 1);
        OK(bind(client, &source.any, size_of(&source)) || connect_to(client, local_name(listener)));
        int server = accept(listener, NULL, NULL);
        /* The client offers a slot, which the last round's server would take if it went by the addresses. */
        events_now(client);
        if (old_server >= 0) {
            events_now(old_server);
            CHECK(send(old_server, "old", 3, MSG_NOSIGNAL) < 0 && !close(old_server));
        }
        if (round % 2)
            reach_lane((pair){client, server});
        else
            OK(poll(&(struct pollfd){client, POLLIN, 0}, 1, 0));
        sprintf(word, "round %d", round);
        say(server, word), hear(client, word);
        OK(setsockopt(client, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)) || close(client));
        CHECK(await(old_server = server, POLLIN) & POLLHUP);
    }
}
