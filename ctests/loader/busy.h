/* What the loader's tests share: checks, and a connection that has a lane whenever EXPECT_LANE is set. */
#pragma once

#include "../harness/kernel_tcp.h"
#include <arpa/inet.h>
#include <errno.h>
#include <stdbool.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, #condition))
#define COUNT(array) (sizeof(array) / sizeof *(array))

struct named_case {
    const char *name;
    void (*run)(void);
};

static inline void fail_at(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: %s (errno: %s)\n", file, line, condition, strerror(errno));
    _exit(1);
}

static inline int run_case(const struct named_case *cases, size_t count, const char *name)
{
    size_t index = 0;
    while (index < count && strcmp(cases[index].name, name))
        index++;
    CHECK(index < count);
    cases[index].run();
    return 0;
}

static inline bool echoes(int fd)
{
    char byte = '.';
    return write(fd, &byte, 1) == 1 && read(fd, &byte, 1) == 1 && byte == '.';
}

static inline bool succeeds(pid_t child)
{
    int status;
    return waitpid(child, &status, 0) == child && status == 0;
}

/* Plays ping-pong until the kernel no longer carries the bytes. The script's time limit ends a wait in vain. */
static inline void warm_up(int fd)
{
    for (;; usleep(2000)) {
        long before = kernel_tcp_counter(fd, KERNEL_BYTES_SENT) + kernel_tcp_counter(fd, KERNEL_BYTES_RECEIVED);
        for (int round = 0; round < 50; round++)
            CHECK(echoes(fd));
        long after = kernel_tcp_counter(fd, KERNEL_BYTES_SENT) + kernel_tcp_counter(fd, KERNEL_BYTES_RECEIVED);
        if (after == before || !getenv("EXPECT_LANE"))
            return;
    }
}

static inline int listen_anywhere(struct sockaddr_in *address)
{
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t len = sizeof *address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!bind(listener, (void *)address, len) && !listen(listener, 1));
    CHECK(!getsockname(listener, (void *)address, &len));
    return listener;
}

static inline void echo_to_the_end(int fd)
{
    char byte;
    while (read(fd, &byte, 1) == 1)
        CHECK(write(fd, &byte, 1) == 1);
}

/* Returns a busy connection to a child, which runs `serve` on its end and exits. */
static inline int connect_to(void (*serve)(int), int socket_flags)
{
    struct sockaddr_in address;
    int listener = listen_anywhere(&address);
    if (fork() == 0) {
        serve(accept(listener, NULL, NULL));
        exit(0);
    }
    close(listener);
    int fd = socket(AF_INET, SOCK_STREAM | socket_flags, 0);
    CHECK(!connect(fd, (void *)&address, sizeof address));
    warm_up(fd);
    return fd;
}

static inline int busy_connection(void)
{
    return connect_to(echo_to_the_end, 0);
}
