/* Echoes on any number of connections, until it is killed. */
#include <sys/epoll.h>

#include "common.h"

static void watch(int set, int fd) {
    REQUIRE(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}) == 0);
}

int main(void) {
    static char block[1 << 16];
    struct sockaddr_in address = server_address();
    int listener = socket(AF_INET, SOCK_STREAM, 0), set = epoll_create1(0);
    REQUIRE(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0);
    REQUIRE(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, 1024) == 0);
    watch(set, listener);
    for (struct epoll_event event;;) {
        if (epoll_wait(set, &event, 1, -1) != 1) continue;
        if (event.data.fd == listener) {
            watch(set, accept(listener, NULL, NULL));
            continue;
        }
        ssize_t len = read(event.data.fd, block, sizeof block);
        if (len <= 0 || send(event.data.fd, block, len, MSG_NOSIGNAL) != len) close(event.data.fd);
    }
}
