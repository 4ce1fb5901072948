/* A connection with unread bytes goes to another process, in every way that there is. */
#include "harness.h"

#include <sched.h>
#include <spawn.h>
#include <sys/syscall.h>

static char *const cat[] = {"cat", NULL}, *const no_shim[] = {NULL};

/* Somebody else now echoes the server's end. The stream must go on exactly where the server left it. */
static void expect_echo_of_the_rest(pair p)
{
    OK(close(p.server));
    send_pattern(p.client, SENT, 20000);
    OK(shutdown(p.client, SHUT_WR));
    expect_echoed_pattern(p.client, READ, SENT - READ + 20000);
    EQUAL(recv(p.client, &(char){0}, 1, 0), 0);
}

static const char *cat_command(int fd)
{
    static char command[80];
    snprintf(command, sizeof command, "env -i /bin/cat <&%d >&%d &", fd, fd);
    return command;
}

static void become_cat(int how, pair p)
{
    char *const shell[] = {"sh", "-c", (char *)cat_command(p.server), NULL};
    close(p.client);
    unsetenv("LD_PRELOAD");
    switch (how) {
    case 0: execve("/bin/sh", shell, no_shim); break;
    case 1: execv("/bin/sh", shell); break;
    case 2: execvp("sh", shell); break;
    case 3: execvpe("sh", shell, no_shim); break;
    case 4: execl("/bin/sh", "sh", "-c", shell[2], "0", "1", "2", "3", "4", NULL); break;
    case 5: execlp("sh", "sh", "-c", shell[2], NULL); break;
    case 6: execle("/bin/sh", "sh", "-c", shell[2], NULL, no_shim); break;
    case 7: fexecve(open("/bin/sh", O_RDONLY), shell, no_shim); break;
    case 8: syscall(SYS_execve, "/bin/sh", shell, no_shim); break;
    }
    _exit(1);
}

CASE(every_exec_keeps_the_stream, ANCHORED)
{
    for (int how = 0; how <= 8; how++) {
        pair p = half_read_pair();
        pid_t child = fork();
        if (!child)
            become_cat(how, p);
        expect_exit(child, 0);
        expect_echo_of_the_rest(p);
        OK(close(p.client));
    }
}

static void exec_cat(int fd)
{
    expect_pattern(fd, 0, READ);
    execle("/bin/sh", "sh", "-c", cat_command(fd), NULL, no_shim);
}

CASE(the_owner_itself_execs, ANCHORED)
{
    pid_t child;
    int fd = pair_with_child(exec_cat, &child);
    send_pattern(fd, 0, SENT);
    expect_echoed_pattern(fd, READ, SENT - READ);
    say(fd, "more");
    hear(fd, "more");
}

CASE(vfork_onto_stdio, ANCHORED)
{
    pair p = half_read_pair();
    OK(fcntl(p.server, F_SETFD, FD_CLOEXEC) || fcntl(p.client, F_SETFD, FD_CLOEXEC));
    if (!vfork()) {
        dup2(p.server, 0);
        dup2(p.server, 1);
        execve("/bin/cat", cat, no_shim);
        _exit(1);
    }
    expect_echo_of_the_rest(p);
}

CASE(posix_spawn_with_actions_made_earlier, ANCHORED)
{
    posix_spawn_file_actions_t actions;
    int number = 20;
    OK(posix_spawn_file_actions_init(&actions));
    OK(posix_spawn_file_actions_adddup2(&actions, number, 0) || posix_spawn_file_actions_adddup2(&actions, number, 1));
    pair p = half_read_pair(), bystander = new_pair();
    EQUAL(dup3(p.server, number, O_CLOEXEC), number);
    OK(close(p.server));
    p.server = number;
    for (int i = 0; i < 3; i++)
        OK(fcntl((int[]){p.client, bystander.client, bystander.server}[i], F_SETFD, FD_CLOEXEC));
    OK(posix_spawn(&(pid_t){0}, "/bin/cat", &actions, NULL, cat, no_shim));
    expect_echo_of_the_rest(p);
    EQUAL(takes_lane(bystander.client, bystander.server), on_lane);
}

CASE(system_and_popen_inherit, ANCHORED)
{
    for (int is_popen = 0; is_popen < 2; is_popen++) {
        pair p = half_read_pair();
        OK(fcntl(p.client, F_SETFD, FD_CLOEXEC));
        OK(is_popen ? pclose(popen(cat_command(p.server), "w")) : system(cat_command(p.server)));
        expect_echo_of_the_rest(p);
        OK(close(p.client));
    }
}

CASE(a_forked_child_takes_over, ANCHORED)
{
    for (int how = 0; how < 3; how++) {
        pair p = half_read_pair();
        pid_t child = how == 0 ? fork() : how == 1 ? _Fork() : syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
        if (!child) {
            close(p.client);
            echo(p.server);
            _exit(0);
        }
        expect_echo_of_the_rest(p);
        expect_exit(child, 0);
    }
}

CASE(parent_and_child_read_in_turn, ANCHORED)
{
    pair p = half_read_pair();
    pid_t child = fork();
    if (!child) {
        set_nonblocking(p.server);
        expect_pattern(p.server, READ, 500);
        send_pattern(p.server, 0, 10);
        exit(0);
    }
    expect_exit(child, 0);
    send_pattern(p.server, 10, 10);
    expect_pattern(p.client, 0, 20);
    OK(fcntl(p.server, F_SETFL, 0));
    expect_pattern(p.server, READ + 500, SENT - READ - 500);
}

CASE(a_child_waits_in_an_inherited_epoll_set, ANCHORED)
{
    pair p = new_pair();
    int set = epoll_create1(0);
    struct epoll_event event = {EPOLLIN, {.u64 = 7}};
    OK(epoll_ctl(set, EPOLL_CTL_ADD, p.server, &event));
    pid_t child = fork();
    if (!child) {
        CHECK(epoll_wait(set, &event, 1, PATIENCE_MS) == 1 && event.data.u64 == 7);
        hear(p.server, "child");
        exit(0);
    }
    say(p.client, "child");
    expect_exit(child, 0);
}

static void expect_event(int set, uint64_t data)
{
    struct epoll_event event;
    CHECK(epoll_wait(set, &event, 1, PATIENCE_MS) == 1 && event.data.u64 == data);
}

/* The socket joins the set before the fork, after it, or after the child has begun to wait. */
CASE(a_shared_epoll_set_reports_sockets_that_only_the_other_process_holds, ANCHORED)
{
    for (int when = 0; when < 3; when++) {
        int set = epoll_create1(0), turns[2];
        OK(socketpair(AF_UNIX, SOCK_STREAM, 0, turns));
        pair p = when == 0 ? new_pair() : (pair){-1, -1};
        struct epoll_event event = {EPOLLIN, {.u64 = 7}};
        CHECK(when != 0 || !epoll_ctl(set, EPOLL_CTL_ADD, p.server, &event));
        pid_t child = fork();
        if (!child) {
            close(p.client), close(p.server);
            CHECK(when != 2 || !epoll_wait(set, &event, 1, 0));
            say(turns[1], "ready");
            hear(turns[1], "sent");
            expect_event(set, 7);
            exit(0);
        }
        hear(turns[0], "ready");
        if (when != 0) {
            p = new_pair();
            OK(epoll_ctl(set, EPOLL_CTL_ADD, p.server, &event));
        }
        say(p.client, "x");
        say(turns[0], "sent");
        expect_exit(child, 0);
        expect_event(set, 7);
        hear(p.server, "x");
    }
}

CASE(an_epoll_set_that_only_one_process_uses_keeps_its_lanes, LANE_ONLY)
{
    for (int is_childs = 0; is_childs < 2; is_childs++) {
        int set = epoll_create1(0);
        OK(epoll_wait(set, &(struct epoll_event){0}, 1, 0));
        pid_t child = fork();
        if ((child == 0) == is_childs) {
            pair p = new_pair();
            OK(epoll_ctl(set, EPOLL_CTL_ADD, p.server, &(struct epoll_event){EPOLLIN, {.u64 = 7}}));
            say(p.client, "x");
            expect_event(set, 7);
            hear(p.server, "x");
            CHECK(takes_lane(p.client, p.server));
        }
        if (!child)
            exit(0);
        expect_exit(child, 0);
    }
}

CASE(the_heir_of_both_ends_never_reads_past_a_gap, ANCHORED)
{
    int report[2];
    OK(pipe(report));
    pid_t parent = fork();
    if (!parent) {
        pair p = new_pair();
        say(p.client, "lost?");
        pid_t owner = getpid();
        if (fork())
            raise(SIGKILL);
        while (getppid() == owner)
            sleep_ms(1);
        char got[6] = "";
        bool is_whole = send(p.client, "!", 1, MSG_NOSIGNAL) == 1 && recv(p.server, got, 6, MSG_WAITALL) == 6 && !memcmp(got, "lost?!", 6);
        EQUAL(write(report[1], is_whole || (on_lane && !got[0]) ? "y" : "n", 1), 1);
        _exit(0);
    }
    char verdict;
    close(report[1]);
    EQUAL(waitpid(parent, NULL, 0), parent);
    CHECK(read(report[0], &verdict, 1) == 1 && verdict == 'y');
}

static void detach(int fd)
{
    expect_pattern(fd, 0, READ);
    OK(daemon(1, 1));
    echo(fd);
}

CASE(a_daemon_keeps_its_connection, ANCHORED)
{
    pid_t child;
    int fd = pair_with_child(detach, &child);
    send_pattern(fd, 0, SENT);
    expect_echoed_pattern(fd, READ, SENT - READ);
    expect_exit(child, 0);
    say(fd, "more");
    hear(fd, "more");
}

CASE(a_passed_descriptor_keeps_the_stream, ANCHORED)
{
    int channel[2];
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int))];
    } control = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    struct iovec byte = {&(char){0}, 1};
    struct msghdr message = {NULL, 0, &byte, 1, &control, sizeof control, 0};
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
    if (!fork()) {
        int fd;
        EQUAL(recvmsg(channel[1], &message, 0), 1);
        memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
        echo(fd);
        exit(0);
    }
    pair p = half_read_pair();
    memcpy(CMSG_DATA(&control.header), &p.server, sizeof p.server);
    EQUAL(sendmsg(channel[0], &message, 0), 1);
    expect_echo_of_the_rest(p);
}

static void write_and_exit(int fd)
{
    send_pattern(fd, 0, 50000);
}

CASE(unread_bytes_outlive_their_writer_and_an_exec, ANCHORED)
{
    pid_t child;
    int fd = pair_with_child(write_and_exit, &child), result[2];
    expect_exit(child, 0);
    expect_pattern(fd, 0, READ);
    OK(pipe(result));
    if (!fork()) {
        dup2(fd, 0);
        dup2(result[1], 1);
        execle("/usr/bin/wc", "wc", "-c", NULL, no_shim);
    }
    char count[16] = "";
    CHECK(read(result[0], count, sizeof count - 1) > 0);
    EQUAL(atoi(count), 50000 - READ);
}

CASE(a_fork_alone_costs_no_lane, ANCHORED)
{
    pair p = half_read_pair();
    OK(fcntl(p.server, F_SETFD, FD_CLOEXEC) || fcntl(p.client, F_SETFD, FD_CLOEXEC));
    for (int how = 0; how < 3; how++) {
        pid_t child = fork();
        if (!child && how == 2)
            execl("/bin/true", "true", NULL);
        if (!child)
            exit(how == 1 && (close(p.server) || close(p.client)));
        expect_exit(child, 0);
    }
    OK(system("true"));
    expect_pattern(p.server, READ, SENT - READ);
    EQUAL(takes_lane(p.client, p.server) + takes_lane(p.server, p.client), 2 * on_lane);
}
