/* client MODE: a client of the echo server, for the tests of system calls.
 *
 *   brief     one round trip, which is too little for a lane
 *   busy      enough round trips for a lane, with as few kinds of system call as a client can make
 *   threaded  the same beside a second thread
 *   unaware   the same, and it must see no sign of a child process
 *   lane      gets a lane, and uses it in many ways */
#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>

#include "common.h"

static volatile sig_atomic_t signals;

static void count_signal(int number) { signals += number != 0; }

static void *rest(void *unused) {
    for (;;) pause();
    return unused;
}

static void use_a_lane(int fd) {
    static char block[1 << 16];
    struct epoll_event event = {.events = EPOLLIN};
    int set = epoll_create1(0), status;
    await_lane(fd);
    REQUIRE(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event) == 0 && epoll_wait(set, &event, 1, 5) == 0);
    REQUIRE(write(fd, block, sizeof block) == sizeof block && poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1) == 1);
    REQUIRE(recv(fd, block, sizeof block, MSG_WAITALL) == sizeof block);
    /* A child that uses the socket takes the stream back to TCP. */
    if (fork() == 0) chat(fd, 5), exit(0);
    REQUIRE(wait(&status) > 0 && status == 0);
    chat(fd, 5);
    int second = dial();
    await_lane(second);
    REQUIRE(setuid(getuid()) == 0 && write(second, "x", 1) == 1 && shutdown(second, SHUT_WR) == 0);
    REQUIRE(recv(second, block, 2, MSG_WAITALL) == 1);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    bool is_watchful = !strcmp(argv[1], "unaware");
    if (is_watchful) signal(SIGCHLD, count_signal), signal(SIGSYS, count_signal);
    if (!strcmp(argv[1], "threaded")) REQUIRE(pthread_create(&(pthread_t){0}, NULL, rest, NULL) == 0);
    int fd = dial();
    if (!strcmp(argv[1], "lane"))
        use_a_lane(fd);
    else
        chat(fd, strcmp(argv[1], "brief") ? 300 : 1);
    if (is_watchful) REQUIRE(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD && signals == 0);
    return close(fd);
}
