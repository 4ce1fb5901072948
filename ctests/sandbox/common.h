/* What the sandbox tests share: an echo server's port, and a way to tell which path bytes take. */
#pragma once
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/tcp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* Failures go to standard output, since some tests take standard error apart. */
#define REQUIRE(condition) \
    ((condition) ? (void)0 : (printf("%s:%d: %s (%m)\n", __FILE__, __LINE__, #condition), exit(1)))

static inline struct sockaddr_in server_address(void) {
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(7400), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static inline int dial(void) {
    struct sockaddr_in address = server_address();
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    REQUIRE(connect(fd, (struct sockaddr *)&address, sizeof address) == 0);
    return fd;
}

/* Makes round trips of one byte. */
static inline void chat(int fd, int rounds) {
    for (int round = 0; round < rounds; round++) {
        char sent = (char)(round + fd), got = 0;
        REQUIRE(write(fd, &sent, 1) == 1 && read(fd, &got, 1) == 1 && got == sent);
    }
}

static inline unsigned segments_sent(int fd) {
    struct tcp_info info;
    socklen_t len = sizeof info;
    REQUIRE(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &len) == 0);
    return info.tcpi_data_segs_out;
}

/* Whether 20 round trips leave the kernel's count of segments as it was. */
static inline bool is_on_lane(int fd) {
    unsigned before = segments_sent(fd);
    chat(fd, 20);
    return segments_sent(fd) == before;
}

/* Keeps the connection busy until it has a lane, if the test runs under rsock. */
static inline void await_lane(int fd) {
    time_t deadline = time(NULL) + 60;
    while (!is_on_lane(fd) && getenv("LD_PRELOAD")) REQUIRE(time(NULL) < deadline);
}
