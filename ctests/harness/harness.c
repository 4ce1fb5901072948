/* What the cases have in common: checks, connections and proofs of a lane. runner.c runs them. */
#include "harness.h"
#include "kernel_tcp.h"

#include <dirent.h>
#include <glob.h>
#include <time.h>

bool on_rdma, on_lane, on_rdma_lane, on_sdp;
address host, host_v4;

void fail(const char *file, int line, const char *what, long got, long wanted)
{
    fprintf(stderr, "%s:%d: %s is %ld (%#lx), not %ld (%#lx); errno: %m\n", file, line, what, got, got, wanted, wanted);
    _exit(1);
}

socklen_t size_of(const address *a)
{
    return a->any.sa_family == AF_INET ? sizeof a->v4 : sizeof a->v6;
}

int port_of(const address *a)
{
    return ntohs(a->v4.sin_port);
}

address with_port(address a, int port)
{
    a.v4.sin_port = htons(port);
    return a;
}

address parse_address(const char *text)
{
    address a = {.v6.sin6_family = strchr(text, ':') ? AF_INET6 : AF_INET};
    EQUAL(inet_pton(a.any.sa_family, text, strchr(text, ':') ? (void *)&a.v6.sin6_addr : &a.v4.sin_addr), 1);
    return a;
}

bool same_address(address a, address b)
{
    return !memcmp(&a, &b, size_of(&a));
}

static address name_from(int fd, bool is_peer)
{
    address a = {0};
    socklen_t len = sizeof a;
    OK(is_peer ? getpeername(fd, &a.any, &len) : getsockname(fd, &a.any, &len));
    EQUAL(len, size_of(&a));
    return a;
}

address local_name(int fd)
{
    return name_from(fd, false);
}

address peer_name(int fd)
{
    return name_from(fd, true);
}

int new_socket(void)
{
    int fd = socket(host.any.sa_family, SOCK_STREAM, 0);
    CHECK(fd >= 0);
    return fd;
}

int listener_at(address a, int backlog)
{
    int fd = socket(a.any.sa_family, SOCK_STREAM, 0);
    set_int(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    OK(bind(fd, &a.any, size_of(&a)));
    OK(listen(fd, backlog));
    return fd;
}

int new_listener(void)
{
    return listener_at(host, 64);
}

int connect_to(int fd, address a)
{
    return connect(fd, &a.any, size_of(&a));
}

int dial(int listener)
{
    int fd = new_socket();
    OK(connect_to(fd, local_name(listener)));
    return fd;
}

long tcp_received(int fd)
{
    return kernel_tcp_counter(fd, KERNEL_BYTES_RECEIVED);
}

static long tcp_sent(int fd)
{
    return kernel_tcp_counter(fd, KERNEL_BYTES_SENT);
}

bool takes_lane(int from, int to)
{
    long before = tcp_received(to);
    send_pattern(from, 0, 5);
    await(to, POLLIN);
    expect_pattern(to, 0, 5);
    return tcp_received(to) == before;
}

void reach_lane(pair p)
{
    double end = now_ms() + PATIENCE_MS;
    if (!on_lane)
        return;
    events_now(p.client);
    events_now(p.server);
    while (takes_lane(p.client, p.server) + takes_lane(p.server, p.client) < 2) {
        CHECK(now_ms() < end);
        sleep_ms(1);
    }
}

pair new_pair(void)
{
    int listener = new_listener(), client = dial(listener), server = accept(listener, NULL, NULL);
    CHECK(server >= 0);
    OK(close(listener));
    reach_lane((pair){client, server});
    return (pair){client, server};
}

pair half_read_pair(void)
{
    pair p = new_pair();
    long before = tcp_received(p.server);
    send_pattern(p.client, 0, SENT);
    expect_pattern(p.server, 0, READ);
    EQUAL(tcp_received(p.server) == before, on_lane);
    return p;
}

void echo(int fd)
{
    char buffer[4096];
    ssize_t len;
    while ((len = read(fd, buffer, sizeof buffer)) > 0)
        EQUAL(write(fd, buffer, len), len);
    OK(len);
}

bool echoes_on_lane(int fd)
{
    long before = tcp_received(fd), sent = tcp_sent(fd);
    say(fd, "echo?");
    hear(fd, "echo?");
    return tcp_received(fd) == before && tcp_sent(fd) == sent;
}

int pair_with_child(void (*run)(int fd), pid_t *child)
{
    int listener = new_listener(), client = dial(listener), server = accept(listener, NULL, NULL);
    OK(close(listener));
    if (!(*child = fork())) {
        OK(close(client));
        char word[5];
        while (recv(server, word, 5, MSG_WAITALL) == 5 && !memcmp(word, "echo?", 5))
            say(server, "echo?");
        say(server, "ready");
        run(server);
        exit(0);
    }
    OK(close(server));
    for (double end = now_ms() + PATIENCE_MS; !echoes_on_lane(client) && on_lane; sleep_ms(1))
        CHECK(now_ms() < end);
    say(client, "begin");
    hear(client, "ready");
    return client;
}

address unused_port(void)
{
    int fd = new_listener();
    address a = local_name(fd);
    OK(close(fd));
    return a;
}

void set_int(int fd, int level, int name, int value)
{
    OK(setsockopt(fd, level, name, &value, sizeof value));
}

int get_int(int fd, int level, int name)
{
    int value = -1;
    socklen_t len = sizeof value;
    OK(getsockopt(fd, level, name, &value, &len));
    EQUAL(len, sizeof value);
    return value;
}

void set_timeout(int fd, int name, int ms)
{
    struct timeval time = {ms / 1000, ms % 1000 * 1000};
    OK(setsockopt(fd, SOL_SOCKET, name, &time, sizeof time));
}

void set_nonblocking(int fd)
{
    OK(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK));
}

int events_now(int fd)
{
    struct pollfd p = {fd, ALL_EVENTS, 0};
    CHECK(poll(&p, 1, 0) >= 0);
    return p.revents;
}

int await(int fd, int events)
{
    struct pollfd p = {fd, events, 0};
    EQUAL(poll(&p, 1, PATIENCE_MS), 1);
    return events_now(fd);
}

void say(int fd, const char *text)
{
    EQUAL(write(fd, text, strlen(text)), strlen(text));
}

void hear(int fd, const char *text)
{
    char got[256] = "";
    CHECK(strlen(text) < sizeof got);
    await(fd, POLLIN);
    EQUAL(recv(fd, got, strlen(text), MSG_WAITALL), strlen(text));
    OK(strcmp(got, text));
}

void sleep_ms(int ms)
{
    struct timespec time = {ms / 1000, ms % 1000 * 1000000L};
    while (nanosleep(&time, &time))
        ;
}

double now_ms(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

pthread_t spawn(void *(*run)(void *), int fd)
{
    pthread_t thread;
    OK(pthread_create(&thread, NULL, run, (void *)(long)fd));
    return thread;
}

void *join(pthread_t thread)
{
    void *result;
    OK(pthread_join(thread, &result));
    return result;
}

void await_asleep(pthread_t thread)
{
    char path[60];
    clockid_t clock;
    /* The number of a thread's CPU clock holds its id, which the C library offers in no other way. */
    OK(pthread_getcpuclockid(thread, &clock));
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", ~(clock >> 3));
    /* The thread must be seen asleep several times in a row, since it may also sleep briefly on a lock. */
    double end = now_ms() + PATIENCE_MS;
    for (int times = 0; times < 5; sleep_ms(10)) {
        char state;
        FILE *file = fopen(path, "r");
        CHECK(file && fscanf(file, "%*d (%*[^)]) %c", &state) == 1 && !fclose(file) && now_ms() < end);
        times = state == 'S' ? times + 1 : 0;
    }
}

void expect_exit(pid_t child, int status)
{
    int got;
    EQUAL(waitpid(child, &got, 0), child);
    EQUAL(got, status);
}

int count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static long rxe_counter(const char *name)
{
    char path[200];
    glob_t found;
    long total = 0;
    snprintf(path, sizeof path, "/sys/class/infiniband/*/ports/1/hw_counters/%s", name);
    for (size_t i = 0, count = glob(path, 0, NULL, &found) ? 0 : found.gl_pathc; i < count; i++) {
        FILE *file = fopen(found.gl_pathv[i], "r");
        long value;
        EQUAL(fscanf(file, "%ld", &value), 1);
        total += value;
        fclose(file);
    }
    return total;
}

socklen_t rendezvous_name(int fd, struct sockaddr_un *name)
{
    char ends[2][37];
    address both[] = {local_name(fd), peer_name(fd)};
    for (int i = 0; i < 2; i++)
        snprintf(ends[i], sizeof ends[i], "%024x%08x%04x", 0xffff, ntohl(both[i].v4.sin_addr.s_addr), port_of(&both[i]));
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    return offsetof(struct sockaddr_un, sun_path) + 1 + sprintf(name->sun_path + 1, "rsock/2/%s/%s", ends[1], ends[0]);
}

long number_in(const char *path, const char *format)
{
    char line[1024];
    long number = -1;
    FILE *file = fopen(path, "r");
    while (fgets(line, sizeof line, file))
        sscanf(line, format, &number);
    fclose(file);
    CHECK(number >= 0);
    return number;
}

int is_iwarp(void)
{
    return !access("/sys/class/infiniband/siw0", F_OK);
}

/* Soft-RoCE acknowledges each message and keepalive. Set-up packets are sends, which have a counter of their own.
 * Soft-iWARP has no counters, and its packets are TCP's. */
long rdma_messages(void)
{
    if (is_iwarp())
        return number_in("/proc/net/snmp", "Tcp: %*d %*d %*d %*d %*d %*d %*d %*d %*d %*d %ld");
    sleep_ms(15); /* the counters are cached for 10 ms */
    return rxe_counter("sent_pkts") - rxe_counter("rdma_sends");
}
