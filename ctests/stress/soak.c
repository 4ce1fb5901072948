/*
 * Usage: soak many|cycles|victims IPV4_ADDRESS COUNT [lanes]
 *
 *   many     COUNT connections at once, all busy, and then idle
 *   cycles   COUNT times connect, exchange, close; one in a hundred is busy
 *   victims  COUNT streaming clients, each stopped and killed at random, beside one that is left alone
 *
 * One process answers through epoll, with the complement of each byte. No two connections ask the same at the same
 * time. Every byte is checked, and with "lanes" so is the path.
 */
#include "kernel_tcp.h"
#include "time_scale.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "soak.c:%d: %s (%m)\n", __LINE__, #condition), quit()))

static struct sockaddr_in address = {.sin_family = AF_INET};
static pid_t server;
static bool wants_lanes;

static void quit(void)
{
    if (server)
        kill(server, SIGKILL);
    _exit(1);
}

static double seconds(clockid_t clock)
{
    struct timespec time;
    CHECK(!clock_gettime(clock, &time));
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double cpu_seconds(pid_t pid)
{
    clockid_t clock;
    CHECK(!clock_getcpuclockid(pid, &clock));
    return seconds(clock);
}

static long server_kib(void)
{
    char line[200];
    long kib = 0;
    snprintf(line, sizeof line, "/proc/%d/status", server);
    FILE *status = fopen(line, "r");
    CHECK(status);
    while (fgets(line, sizeof line, status))
        sscanf(line, "VmRSS: %ld", &kib);
    return fclose(status), kib;
}

static int server_descriptors(void)
{
    char path[40];
    int count = 0;
    snprintf(path, sizeof path, "/proc/%d/fd", server);
    DIR *folder = opendir(path);
    while (readdir(folder))
        count++;
    return closedir(folder), count;
}

static void serve(int listener)
{
    struct epoll_event events[64] = {{EPOLLIN, {.fd = listener}}};
    int set = epoll_create1(0);
    CHECK(!epoll_ctl(set, EPOLL_CTL_ADD, listener, events));
    for (;;)
        for (int count = epoll_wait(set, events, 64, -1); count-- > 0;) {
            char buffer[4096];
            int fd = events[count].data.fd;
            if (fd == listener) {
                CHECK((fd = accept(listener, NULL, NULL)) >= 0);
                CHECK(!epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}));
                continue;
            }
            ssize_t len = recv(fd, buffer, sizeof buffer, MSG_DONTWAIT);
            CHECK(len >= 0 || errno == ECONNRESET);
            for (ssize_t i = 0; i < len; i++)
                buffer[i] = ~buffer[i];
            if (len <= 0 || send(fd, buffer, len, MSG_NOSIGNAL) != len)
                CHECK(!close(fd));
        }
}

static int dial(void)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(fd >= 0 && !connect(fd, (void *)&address, sizeof address));
    return fd;
}

static void ask(int fd, long number)
{
    CHECK(write(fd, &number, sizeof number) == sizeof number);
}

static void expect(int fd, long number)
{
    long got;
    alarm(scaled(120));
    CHECK(recv(fd, &got, sizeof got, MSG_WAITALL) == sizeof got && got == ~number);
}

/* Received, and sent. */
static long tcp_bytes(int fd)
{
    return kernel_tcp_counter(fd, KERNEL_BYTES_RECEIVED) + kernel_tcp_counter(fd, KERNEL_BYTES_SENT);
}

/* One request on each connection. Returns how many of them TCP carried. */
static long sweep(const int *fds, long count, bool counts)
{
    long on_tcp = 0, *before = calloc(count, sizeof *before), salt = (long)getpid() << 32 | random();
    for (long i = 0; i < count; i++)
        before[i] = counts ? tcp_bytes(fds[i]) : 0, ask(fds[i], i ^ salt);
    for (long i = 0; i < count; i++)
        expect(fds[i], i ^ salt), on_tcp += counts && tcp_bytes(fds[i]) != before[i];
    return free(before), on_tcp;
}

static void many(long count)
{
    int *fds = calloc(count, sizeof *fds);
    long empty = server_kib(), sweeps = 0, on_tcp;
    double start = seconds(CLOCK_MONOTONIC);
    for (long i = 0; i < count; i++)
        fds[i] = dial();
    while ((on_tcp = sweep(fds, count, true)) && (wants_lanes || sweeps++ < 100))
        CHECK(seconds(CLOCK_MONOTONIC) < start + 600);
    double ready = seconds(CLOCK_MONOTONIC);
    for (int i = 0; i < 50; i++)
        sweep(fds, count, false);
    double each = (seconds(CLOCK_MONOTONIC) - ready) / 50 / count;
    /* Those without a lane go on looking for one for ten seconds. A writer checks within five that it was read. */
    sleep(on_tcp ? 11 : 6);
    double used = cpu_seconds(server) + cpu_seconds(getpid());
    sleep(5);
    used = (cpu_seconds(server) + cpu_seconds(getpid()) - used) / 5;
    printf("%ld connections, %ld on TCP: ready in %.2f s, %.2f us a request, %.1f KiB each in the server; idle, %.4f%% of a CPU\n",
           count, on_tcp, ready - start, each * 1e6, (double)(server_kib() - empty) / count, used * 100);
    CHECK(used < 0.001);
}

static void expect_no_growth(long kib, int descriptors)
{
    for (int tries = 0; server_descriptors() > descriptors && tries < 300; tries++)
        usleep(100000);
    printf("server: %ld KiB and %d descriptors after a tenth, %ld and %d at the end\n", kib, descriptors, server_kib(),
           server_descriptors());
    CHECK(server_descriptors() <= descriptors && server_kib() <= kib + 2048);
}

static void cycles(long count)
{
    long kib = 0, with_lane = 0;
    int descriptors = 0;
    for (long i = 0; i < count; i++) {
        int fd = dial();
        for (int trips = 0; sweep(&fd, 1, i % 100 == 0) && trips < (wants_lanes ? 100000 : 100); trips++)
            ;
        with_lane += i % 100 == 0 && !sweep(&fd, 1, true);
        if (i == count / 10)
            kib = server_kib(), descriptors = server_descriptors();
        /* A reset leaves no TIME_WAIT, which would use up the ports. */
        CHECK(i % 200 == 0 || !setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
        CHECK(!close(fd));
    }
    printf("%ld cycles, %ld with a lane; ", count, with_lane);
    expect_no_growth(kib, descriptors);
    CHECK(!wants_lanes || with_lane >= count / 100);
}

static void victims(long count)
{
    long kib = 0;
    int bystander = dial(), descriptors = 0, status;
    while (sweep(&bystander, 1, true) && wants_lanes)
        ;
    for (long i = 0; i < count; i++) {
        pid_t victim = fork();
        if (!victim)
            for (int fd = (server = 0, dial());;)
                sweep(&fd, 1, false);
        for (int pause = random() % 4; pause >= 0; pause--) {
            usleep(random() % (getenv("SLOW") ? 400000 : 4000));
            if (i == count / 10)
                kib = server_kib(), descriptors = server_descriptors();
            CHECK(!kill(victim, pause % 2 ? SIGSTOP : SIGCONT));
            CHECK(!sweep(&bystander, 1, wants_lanes));
        }
        CHECK(random() % 2 || !kill(victim, SIGSTOP));
        CHECK(!kill(victim, SIGKILL) && waitpid(victim, &status, 0) == victim && status == SIGKILL);
    }
    printf("%ld victims; ", count);
    expect_no_growth(kib, descriptors + 1);
}

int main(int argc, char **argv)
{
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(argc >= 4 && inet_aton(argv[2], &address.sin_addr) && !bind(listener, (void *)&address, sizeof address));
    CHECK(!listen(listener, 4096) && !getsockname(listener, (void *)&address, &(socklen_t){sizeof address}));
    wants_lanes = argc > 4;
    if (!(server = fork()))
        serve(listener);
    setvbuf(stdout, NULL, _IOLBF, 0);
    signal(SIGALRM, (void *)quit);
    (!strcmp(argv[1], "many") ? many : !strcmp(argv[1], "cycles") ? cycles : victims)(atol(argv[3]));
    CHECK(!waitpid(server, NULL, WNOHANG) && !kill(server, SIGKILL));
    return 0;
}
