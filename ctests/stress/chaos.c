/*
 * Usage: chaos IPV4_ADDRESS SEED ROUNDS [lanes|late-lanes]
 *
 * Each round is one connection between two processes. Both send a stream in which every byte is a function
 * of its offset, and check the other's, while they at random change how they call, pause, fork, exec with
 * and without the preload, and hand the socket to stdio or splice. With "lanes", the kernel's counters
 * must show that at least a quarter of the rounds had bytes on both paths. With "late-lanes", which
 * many rounds are too short for, some must have had bytes on both.
 */
#include "kernel_tcp.h"
#include "time_scale.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { IN, OUT, LARGEST = 150000, ROUND_LIMIT_S = 120 };

/* One end of a round. It is in a shared file, so that it goes on across fork and exec. */
static struct end {
    int fd, state_fd, side;
    uint64_t round, random, done[2], total[2], tcp_received;
    bool is_shut, has_ended;
} *end;

static unsigned char buffer[LARGEST], pattern[LARGEST + 65521];

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

static _Noreturn void fail(int line, const char *what)
{
    fprintf(stderr, "chaos.c:%d: %s (%m); round %lu, side %d, read %lu of %lu, wrote %lu of %lu\n", line, what, end->round,
            end->side, end->done[IN], end->total[IN], end->done[OUT], end->total[OUT]);
    _exit(1);
}

static uint64_t mix(uint64_t x)
{
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

static uint64_t below(uint64_t limit)
{
    return mix(end->random += 0x9E3779B97F4A7C15) % limit;
}

/* Each round and direction starts at its own place in the pattern, whose period is a prime. */
static const unsigned char *expected(int way)
{
    return pattern + (end->done[way] + mix(end->round * 2 + (end->side ^ way)) % 65521) % 65521;
}

static size_t some(void)
{
    return 1 + below((int[]){8, 300, 9000, LARGEST}[below(4)]);
}

static void receive(void)
{
    size_t len = some(), cut = below(len);
    struct iovec parts[] = {{buffer, cut}, {buffer + cut, len - cut}};
    int flags = MSG_DONTWAIT | (below(8) ? 0 : MSG_PEEK);
    ssize_t got = below(2) ? recv(end->fd, buffer, len, flags)
                           : recvmsg(end->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, flags);
    CHECK(got >= 0);
    CHECK(!memcmp(buffer, expected(IN), got));
    end->done[IN] += flags & MSG_PEEK ? 0 : got;
    end->has_ended = !got;
    CHECK(got ? end->done[IN] <= end->total[IN] : end->done[IN] == end->total[IN]);
}

static void transmit(void)
{
    size_t left = end->total[OUT] - end->done[OUT], len = some();
    ssize_t sent = send(end->fd, expected(OUT), len < left ? len : left, MSG_DONTWAIT | MSG_NOSIGNAL);
    CHECK(sent >= 0 || errno == EAGAIN);
    end->done[OUT] += sent > 0 ? sent : 0;
    if (end->done[OUT] == end->total[OUT])
        CHECK((end->is_shut = !shutdown(end->fd, SHUT_WR)));
}

static int await(void)
{
    struct pollfd one = {end->fd, (end->has_ended ? 0 : POLLIN) | (end->is_shut ? 0 : POLLOUT), 0};
    if (below(4)) {
        CHECK(poll(&one, 1, -1) == 1);
        return one.revents & one.events;
    }
    struct epoll_event event = {one.events | (below(2) ? EPOLLET : EPOLLONESHOT), {0}};
    int set = epoll_create1(EPOLL_CLOEXEC);
    CHECK(!epoll_ctl(set, EPOLL_CTL_ADD, end->fd, &event) && epoll_wait(set, &event, 1, -1) == 1 && !close(set));
    return event.events & one.events;
}

static void join(pid_t child)
{
    int status;
    CHECK(waitpid(child, &status, 0) == child && !status);
}

static void run(long steps);

static void upset(void)
{
    char state[16], steps[16];
    int kind = below(10);
    long count = below(30);
    if (kind < 2) {
        /* One pause in fifty is long enough for a full lane to give way to TCP. */
        usleep(below(50) ? below(300) : 130000);
    } else if (kind == 2) {
        int copy = dup(end->fd);
        CHECK(copy >= 0 && !close(end->fd));
        end->fd = copy;
    } else if (kind == 3) {
        CHECK(below(2) ? !fclose(fdopen(dup(end->fd), "r")) : splice(end->fd, NULL, -1, NULL, 1, 0) == -1);
    } else {
        int fd = end->fd, has_shim = below(2);
        pid_t child = fork();
        if (child)
            return join(child), (void)(end->fd = fd);
        if (kind >= 8) {
            snprintf(state, sizeof state, "%d", end->state_fd);
            snprintf(steps, sizeof steps, "%ld", count);
            execve("/proc/self/exe", (char *[]){"chaos", state, steps, NULL}, has_shim ? environ : (char *[]){NULL});
            CHECK(!"exec");
        }
        run(kind >= 6 ? count : 0);
        _exit(0);
    }
}

static void run(long steps)
{
    while (steps-- && !(end->has_ended && end->is_shut)) {
        int events = await();
        if (events & POLLIN && (below(4) || !(events & POLLOUT)))
            receive();
        if (events & POLLOUT)
            transmit();
        if (!below(60))
            upset();
    }
}

static void play(int fd, uint64_t round)
{
    *end = (struct end){fd, end->state_fd, end->side, round, mix(round * 2 + end->side), {0}, {0}, 0, false, false};
    for (int way = IN; way <= OUT; way++)
        end->total[way] = mix(~round * 2 + (end->side ^ way)) % 1200000;
    alarm(scaled(ROUND_LIMIT_S));
    CHECK(!setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    run(-1);
    end->tcp_received = kernel_tcp_counter(end->fd, KERNEL_BYTES_RECEIVED) - 1; /* the FIN counts */
    CHECK(!close(end->fd));
}

static void map_state(int fd)
{
    end = mmap(NULL, sizeof *end, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    end->state_fd = fd;
}

int main(int argc, char **argv)
{
    for (size_t i = 0; i < sizeof pattern; i++)
        pattern[i] = i < 65521 ? mix(i + 1) : pattern[i - 65521];
    if (argc == 3) {
        map_state(atoi(argv[1]));
        run(atol(argv[2]));
        return 0;
    }
    struct sockaddr_in address = {.sin_family = AF_INET};
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (argc < 4 || !inet_aton(argv[1], &address.sin_addr) || bind(listener, (void *)&address, sizeof address) ||
        listen(listener, 1) || getsockname(listener, (void *)&address, &(socklen_t){sizeof address}))
        return fputs("usage: chaos IPV4_ADDRESS SEED ROUNDS [lanes|late-lanes]\n", stderr), 2;
    pid_t server = fork();
    int state = memfd_create("chaos", 0);
    if (ftruncate(state, sizeof *end))
        return 2;
    map_state(state);
    end->side = !server;
    if (server)
        close(listener);
    long first = atol(argv[2]), rounds = atol(argv[3]), with_lane = 0, with_both = 0;
    for (long round = first; round < first + rounds; round++) {
        int fd = server ? socket(AF_INET, SOCK_STREAM, 0) : accept(listener, NULL, NULL);
        CHECK(fd >= 0 && (!server || !connect(fd, (void *)&address, sizeof address)));
        play(fd, round);
        with_lane += end->tcp_received < end->total[IN];
        with_both += end->tcp_received < end->total[IN] && end->tcp_received > 0;
    }
    if (!server)
        return 0;
    join(server);
    printf("%ld rounds; the client read from a lane in %ld, and from both paths in %ld\n", rounds, with_lane, with_both);
    if (argc > 4 && !strcmp(argv[4], "late-lanes"))
        return !with_both;
    return argc > 4 && with_both < rounds / 4;
}
