/* Getting onto a lane and off it, and peers that stop, die or scribble. */
#include "harness.h"

#include <sys/resource.h>

static pair pair_between(const char *listen_on, const char *connect_to_address)
{
    int listener = listener_at(parse_address(listen_on), 1);
    address target = with_port(parse_address(connect_to_address), ntohs(local_name(listener).v4.sin_port));
    int client = socket(target.any.sa_family, SOCK_STREAM, 0);
    OK(connect_to(client, target));
    return (pair){client, accept(listener, NULL, NULL)};
}

CASE(lanes_for_every_form_of_address, LANE_ONLY)
{
    char v4[40], mapped[48];
    snprintf(mapped, sizeof mapped, "::ffff:%s", inet_ntop(AF_INET, &host_v4.v4.sin_addr, v4, sizeof v4));
    const char *forms[][2] = {{"0.0.0.0", v4}, {"::", v4}, {"0.0.0.0", mapped}, {"::", mapped}, {"::1", "::1"}, {"0.0.0.0", "127.0.0.2"}};
    for (int i = 0; i < (on_rdma_lane ? 4 : 6); i++)
        reach_lane(pair_between(forms[i][0], forms[i][1]));
}

CASE(accept_fork_and_serve_gets_a_lane, LANE_ONLY)
{
    pid_t child;
    CHECK(echoes_on_lane(pair_with_child(echo, &child)));
}

/* Answers an "echo?", or else exchanges patterns, which shows that each lane joins the right two ends. */
static void answer_once(int fd)
{
    char word[6] = "";
    EQUAL(recv(fd, word, 5, MSG_WAITALL), 5);
    if (!strcmp(word, "echo?"))
        return say(fd, word);
    expect_pattern(fd, 0, 100);
    send_pattern(fd, 0, 100);
}

/* More than either end can look for at once, and busy in opposite orders. */
CASE(a_crowd_gets_its_lanes, LANE_ONLY)
{
    int count = on_rdma_lane ? 24 : 400, listener = new_listener(), clients[400];
    struct pollfd servers[400];
    for (int i = 0; i < count; i++) {
        clients[i] = dial(listener);
        servers[count - 1 - i] = (struct pollfd){accept(listener, NULL, NULL), POLLIN, 0};
    }
    if (!fork())
        while (poll(servers, count, -1) > 0)
            for (int i = 0; i < count; i++)
                if (servers[i].revents)
                    answer_once(servers[i].fd);
    for (int i = 0; i < count; i++)
        events_now(clients[i]);
    double end = now_ms() + PATIENCE_MS;
    for (int i = 0; i < count; i++)
        while (!echoes_on_lane(clients[i]))
            CHECK(now_ms() < end);
    for (int i = 0; i < count; i++)
        say(clients[i], "swap!"), send_pattern(clients[i], 0, 100);
    for (int i = 0; i < count; i++)
        expect_pattern(clients[i], 0, 100);
}

/* Each stream goes on, checked, until the kernel's counter has stood still for many writes running. */
CASE(busy_connections_get_lanes_in_mid_stream, LATE_LANE_ONLY)
{
    enum { PAIRS = 4, PART = 3000, ENOUGH = 50 };
    int ends[2 * PAIRS];
    for (int i = 0; i < PAIRS; i++) {
        pair p = new_pair();
        ends[2 * i] = p.client, ends[2 * i + 1] = p.server;
    }
    double end = now_ms() + PATIENCE_MS;
    for (size_t at = 0, on_lanes = 0; on_lanes < ENOUGH; at += PART, on_lanes++) {
        CHECK(now_ms() < end);
        for (int i = 0; i < 2 * PAIRS; i++) {
            long before = tcp_received(ends[i ^ 1]);
            send_pattern(ends[i], at, PART);
            expect_pattern(ends[i ^ 1], at, PART);
            if (tcp_received(ends[i ^ 1]) != before)
                on_lanes = 0;
        }
    }
    for (int i = 0; i < 2 * PAIRS; i++)
        CHECK(tcp_received(ends[i]) >= PART);
}

static int by_falling_port(const void *one, const void *other)
{
    address a = local_name(*(const int *)one), b = local_name(*(const int *)other);
    return port_of(&b) - port_of(&a);
}

/* Within half of the 10 s for which an end looks, so that no other name has been given up for that reason. */
static void expect_name_held(int fd)
{
    struct sockaddr_un name;
    char line[300];
    bool is_held = false;
    rendezvous_name(fd, &name);
    for (double end = now_ms() + 5000; !is_held; sleep_ms(10)) {
        CHECK(now_ms() < end);
        FILE *sockets = fopen("/proc/net/unix", "r");
        while (fgets(line, sizeof line, sockets))
            is_held |= strstr(line, name.sun_path + 1) != NULL;
        fclose(sockets);
    }
}

/* Or two ends could each use up their names, on connections that the other has far back in its line. */
CASE(names_taken_out_of_turn_give_way, LANE_ONLY | SHM_ONLY)
{
    enum { COUNT = 200 };
    int listener = listener_at(host_v4, COUNT), clients[COUNT];
    for (int i = 0; i < COUNT; i++)
        clients[i] = dial(listener);
    qsort(clients, COUNT, sizeof *clients, by_falling_port);
    for (int i = 0; i < COUNT; i++)
        events_now(clients[i]);
    expect_name_held(clients[COUNT - 1]);
}

enum { SIZE = 400000 };

static void write_then_read(int fd)
{
    set_int(fd, SOL_SOCKET, SO_SNDBUF, SIZE);
    send_pattern(fd, 0, SIZE);
    expect_pattern(fd, 0, SIZE);
}

static void then_echo(int fd)
{
    write_then_read(fd);
    echo(fd);
}

CASE(both_ends_write_more_than_a_lane_holds_before_they_read, ANCHORED)
{
    pid_t child;
    int fd = pair_with_child(then_echo, &child);
    write_then_read(fd);
    for (double end = now_ms() + PATIENCE_MS; !echoes_on_lane(fd) && on_lane;)
        CHECK(now_ms() < end);
}

CASE(a_peek_sees_across_the_switch, ANCHORED)
{
    char got[16];
    int listener = new_listener(), client = dial(listener), server = accept(listener, NULL, NULL), unread;
    say(client, "tcp");
    long before = (await(server, POLLIN), tcp_received(server));
    /* The other direction shows when the lane has come, and leaves the first bytes unread. */
    for (double end = now_ms() + PATIENCE_MS; on_lane && !takes_lane(server, client); sleep_ms(1))
        CHECK(now_ms() < end);
    say(client, "lane");
    EQUAL(recv(server, got, 7, MSG_PEEK | MSG_WAITALL), 7);
    EQUAL(tcp_received(server) == before, on_lane);
    CHECK(!ioctl(server, FIONREAD, &unread) && unread == 7);
    EQUAL(read(server, got, sizeof got), 7);
    OK(memcmp(got, "tcplane", 7));
}

static void answer_and_close(int fd)
{
    hear(fd, "?");
    send_pattern(fd, 0, 5000);
    close(fd);
}

CASE(a_readable_socket_never_gives_eagain, ANCHORED)
{
    for (int i = 0; i < (on_rdma_lane ? 5 : 200); i++) {
        pid_t child;
        char got[100];
        int fd = pair_with_child(answer_and_close, &child);
        set_nonblocking(fd);
        say(fd, "?");
        for (ssize_t len = 1; len;)
            CHECK(poll(&(struct pollfd){fd, POLLIN, 0}, 1, PATIENCE_MS) == 1 && (len = read(fd, got, sizeof got)) >= 0);
        expect_exit(child, 0);
        OK(close(fd));
    }
}

static void stop(pid_t child)
{
    OK(kill(child, SIGSTOP));
    EQUAL(waitpid(child, NULL, WUNTRACED), child);
}

static void expect_all(int fd)
{
    expect_pattern(fd, 0, 3000);
    EQUAL(read(fd, &(char){0}, 1), 0);
}

static void fall_back_on_cue(int fd)
{
    hear(fd, "go");
    CHECK(fdopen(fd, "r"));
    pause();
}

CASE(a_socket_stays_writable_while_its_lane_ends, ANCHORED)
{
    for (int i = 0; i < (on_rdma_lane ? 4 : 100); i++) {
        pid_t child;
        int fd = pair_with_child(fall_back_on_cue, &child), set = epoll_create1(0);
        struct epoll_event event = {EPOLLOUT, {0}};
        OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
        say(fd, "go");
        for (double end = now_ms() + (on_rdma_lane ? 300 : 5); now_ms() < end;)
            if (i % 2)
                EQUAL(epoll_wait(set, &event, 1, 0), 1);
            else
                EQUAL(events_now(fd), POLLOUT);
        OK(kill(child, SIGKILL) || close(fd) || close(set));
        expect_exit(child, SIGKILL);
    }
}

CASE(a_stopped_reader_gets_everything_later, ANCHORED)
{
    pid_t child;
    int fd = pair_with_child(expect_all, &child);
    stop(child);
    send_pattern(fd, 0, 3000);
    OK(close(fd));
    sleep_ms(1500);
    OK(kill(child, SIGCONT));
    expect_exit(child, 0);
}

CASE(falling_back_needs_no_answer_from_a_stopped_peer, ANCHORED)
{
    pid_t child;
    int fd = pair_with_child(echo, &child);
    stop(child);
    say(fd, "lane ");
    FILE *stream = fdopen(fd, "r+");
    CHECK(fputs("stdio\n", stream) >= 0 && !fflush(stream));
    OK(kill(child, SIGCONT));
    char line[20];
    CHECK(fgets(line, sizeof line, stream) && !strcmp(line, "lane stdio\n"));
}

CASE(unread_bytes_that_a_stopped_peer_cannot_resend_reset, LANE_ONLY)
{
    pid_t child;
    int fd = pair_with_child(echo, &child);
    say(fd, "stranded");
    await(fd, POLLIN);
    stop(child);
    FILE *stream = fdopen(fd, "r");
    /* What had arrived comes first. Over RDMA the sender may have begun to resend that, so it is dropped. */
    EQUAL(fread((char[20]){0}, 1, 20, stream), on_rdma_lane ? 0 : strlen("stranded"));
    CHECK(ferror(stream) && errno == ECONNRESET);
}

static void *fall_back(void *fd)
{
    return fdopen((long)fd, "r");
}

CASE(bytes_that_a_stopped_peer_has_yet_to_resend_stay_readable, LANE_ONLY)
{
    pid_t child;
    int fd = pair_with_child(echo, &child);
    say(fd, "returned");
    await(fd, POLLIN);
    stop(child);
    pthread_t falling_back = spawn(fall_back, fd);
    await_asleep(falling_back);
    for (int look = 0; look < 20; look++, sleep_ms(1))
        CHECK(events_now(fd) & POLLIN);
    OK(kill(child, SIGCONT));
    hear(fd, "returned");
    CHECK(join(falling_back));
}

static void die_without_reading(int fd)
{
    say(fd, "last words");
    await(fd, POLLIN);
    raise(SIGKILL);
}

CASE(a_peer_killed_with_bytes_unread_resets, ANCHORED)
{
    pid_t child;
    int fd = pair_with_child(die_without_reading, &child);
    await(fd, POLLIN);
    say(fd, "unread");
    expect_exit(child, SIGKILL);
    hear(fd, "last words");
    FAILS(read(fd, &(char){0}, 1), ECONNRESET);
    EQUAL(read(fd, &(char){0}, 1), 0);
}

static int report[2];

static void fork_and_die(int fd)
{
    pid_t owner = getpid();
    await(fd, POLLIN);
    if (fork())
        raise(SIGKILL);
    while (getppid() == owner)
        sleep_ms(10);
    hear(fd, "unread");
    say(fd, "the heir");
    say(report[1], "r");
}

CASE(the_heir_of_a_killed_owner_goes_on, ANCHORED)
{
    pid_t child;
    char verdict;
    OK(pipe(report));
    int fd = pair_with_child(fork_and_die, &child);
    say(fd, "unread");
    OK(close(report[1]));
    EQUAL(read(report[0], &verdict, 1), 1);
    hear(fd, "the heir");
}

CASE(no_descriptor_to_spare_means_tcp, ANCHORED)
{
    int listener = new_listener(), client = dial(listener), server = accept(listener, NULL, NULL);
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){server + 1, server + 1}));
    for (int i = 0; i < 100; i++)
        CHECK(!takes_lane(client, server) && !takes_lane(server, client));
}

CASE(the_route_is_known_with_or_without_a_lane, LANE_ONLY)
{
    char before[256], after[256];
    socklen_t before_len = sizeof before, after_len = sizeof after;
    int listener = new_listener(), client = dial(listener), server = accept(listener, NULL, NULL);
    OK(getsockopt(server, SOL_RDMA, RDMA_ROUTE, before, &before_len));
    reach_lane((pair){client, server});
    OK(getsockopt(server, SOL_RDMA, RDMA_ROUTE, after, &after_len));
    CHECK(before_len == after_len && (after_len > 0) == (on_rdma_lane && !is_iwarp()));
    /* The two GIDs. The flow label goes with the port. */
    CHECK(!after_len || !memcmp(before + 16, after + 16, 32));
    after_len = sizeof after;
    OK(getsockopt(listener, SOL_RDMA, RDMA_ROUTE, after, &after_len));
    EQUAL(after_len, 0);
}
