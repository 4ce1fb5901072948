/* What production servers do around their connections, none of which may cost them their lanes. */
#include "harness.h"

#include <spawn.h>
#include <sys/resource.h>

static pair cold_pair(void)
{
    int listener = new_listener(), client = dial(listener), server = accept(listener, NULL, NULL);
    OK(close(listener));
    return (pair){client, server};
}

static void await_echo_on_lane(int fd)
{
    for (double end = now_ms() + PATIENCE_MS; !echoes_on_lane(fd) && on_lane; sleep_ms(1))
        CHECK(now_ms() < end);
}

CASE(a_lane_returns_after_a_child_that_kept_nothing, ANCHORED)
{
    pair p = half_read_pair();
    for (int round = 0; round < 3; round++) {
        OK(round % 2 ? pclose(popen("true", "r")) : system("true"));
        if (!round)
            expect_pattern(p.server, READ, SENT - READ);
        reach_lane(p);
    }
}

/* The child ends at once, and its own child reads much later. */
CASE(no_lane_starts_while_a_grandchild_holds_the_socket, ANCHORED)
{
    int go[2], got[2];
    char command[200];
    pair p = new_pair();
    OK(pipe(go) || pipe(got) || fcntl(p.client, F_SETFD, FD_CLOEXEC));
    snprintf(command, sizeof command, "bash -c '(read <&%d; head -c 4 <&%d >&%d) &'", go[0], p.server, got[1]);
    OK(system(command));
    for (int trip = 0; trip < 200; trip++, sleep_ms(1))
        CHECK(!takes_lane(p.client, p.server) && !takes_lane(p.server, p.client));
    say(p.client, "yours, mine");
    EQUAL(write(go[1], "\n", 1), 1);
    EQUAL(read(got[0], command, 4), 4);
    OK(memcmp(command, "your", 4));
    hear(p.server, "s, mine");
    for (int trip = 0; trip < 200; trip++, sleep_ms(1))
        takes_lane(p.client, p.server), takes_lane(p.server, p.client);
}

CASE(a_one_shot_entry_that_is_left_behind_holds_no_lane_back, ANCHORED)
{
    int listener = new_listener(), client = new_socket(), set = epoll_create1(0);
    struct epoll_event event = {EPOLLOUT | EPOLLONESHOT, {.u64 = 7}};
    OK(connect_to(client, local_name(listener)) || epoll_ctl(set, EPOLL_CTL_ADD, client, &event));
    EQUAL(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
    pair p = {client, accept(listener, NULL, NULL)};
    reach_lane(p);
    say(p.server, "x");
    await(client, POLLIN);
    EQUAL(epoll_wait(set, &event, 1, 0), 0);
    OK(epoll_ctl(set, EPOLL_CTL_MOD, client, &(struct epoll_event){EPOLLIN | EPOLLONESHOT, {.u64 = 8}}));
    CHECK(epoll_wait(set, &event, 1, 0) == 1 && event.data.u64 == 8);
    EQUAL(epoll_wait(set, &event, 1, 0), 0);
}

static void pass(int channel, int *fd, bool is_sender)
{
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof *fd)];
    } control = {{CMSG_LEN(sizeof *fd), SOL_SOCKET, SCM_RIGHTS}};
    struct msghdr message = {NULL, 0, &(struct iovec){&(char){0}, 1}, 1, &control, sizeof control, 0};
    memcpy(CMSG_DATA(&control.header), fd, sizeof *fd);
    EQUAL(is_sender ? sendmsg(channel, &message, 0) : recvmsg(channel, &message, 0), 1);
    memcpy(fd, CMSG_DATA(&control.header), sizeof *fd);
}

/* Returns a channel to a process that echoes on the socket that it is sent. */
static int start_worker(void)
{
    int channel[2], fd = -1;
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
    if (!fork()) {
        pass(channel[1], &fd, false);
        echo(fd);
        exit(0);
    }
    return channel[0];
}

CASE(a_socket_that_is_handed_to_a_worker_gets_a_lane, ANCHORED)
{
    int worker = start_worker();
    pair p = cold_pair();
    pass(worker, &p.server, true);
    OK(close(p.server));
    await_echo_on_lane(p.client);
}

CASE(a_passed_socket_gets_no_lane_while_another_process_may_hold_it, ANCHORED)
{
    for (int has_forked = 0; has_forked < 2; has_forked++) {
        int worker = start_worker(), go[2];
        pair p = cold_pair();
        OK(pipe(go));
        pass(worker, &p.server, true);
        if (has_forked && !fork()) {
            EQUAL(read(go[0], &(char){0}, 1), 1);
            say(p.server, "still here");
            exit(0);
        }
        if (has_forked)
            OK(close(p.server));
        for (int trip = 0; trip < 100; trip++, sleep_ms(1))
            CHECK(!echoes_on_lane(p.client));
        if (has_forked)
            EQUAL(write(go[1], "", 1), 1);
        else
            say(p.server, "still here");
        hear(p.client, "still here");
    }
}

CASE(a_socket_that_is_bound_to_an_interface_gets_a_lane, ANCHORED | SHM_AS_ROOT)
{
    int listener = listener_at(parse_address("127.0.0.1"), 1), client = socket(AF_INET, SOCK_STREAM, 0);
    OK(setsockopt(client, SOL_SOCKET, SO_BINDTODEVICE, "lo", 2) || connect_to(client, local_name(listener)));
    reach_lane((pair){client, accept(listener, NULL, NULL)});
}

static void forbid_processes(void)
{
    OK(setuid(12345) || setrlimit(RLIMIT_NPROC, &(struct rlimit){0, 0}));
}

static void enter_jail(void)
{
    OK(chroot("/usr/share") || setuid(65534));
}

CASE(a_server_that_confines_itself_gets_lanes, ANCHORED | SHM_AS_ROOT)
{
    void (*const ways[])(void) = {forbid_processes, enter_jail};
    int listener = new_listener();
    for (int way = 0; way < 2; way++) {
        if (!fork()) {
            ways[way]();
            echo(accept(listener, NULL, NULL));
            _exit(0);
        }
        pid_t client = fork();
        if (!client) {
            OK(setuid(65534));
            await_echo_on_lane(dial(listener));
            exit(0);
        }
        expect_exit(client, 0);
    }
}

/* The kernel goes on naming root as the socket's owner, so the two ends need the site key. */
CASE(a_server_that_changes_its_user_after_accept_gets_a_lane, ANCHORED | SHM_AS_ROOT)
{
    pair p = cold_pair();
    if (!fork()) {
        OK(close(p.client) || setuid(12345));
        echo(p.server);
        exit(0);
    }
    OK(close(p.server));
    await_echo_on_lane(p.client);
}
