/*
 * A plain sockets program, with both ends in it.
 *
 *   pairs TEST IPV4_ADDRESS SECONDS SERVER_CPU CLIENT_CPU [IDLE]
 *
 *   trips     64 B there and back, blocking
 *   epoll     the same, with both ends in epoll_wait beside IDLE other connections
 *   small     64 B writes one way, timed until the reader confirms their sum
 *   nagle     the same without TCP_NODELAY
 *   large     64 KiB writes
 *   connects  connect, one request, close
 *   short     connect, 20 requests, close; and how many of a connection's requests and replies take TCP
 *   idle      the memory that the client pins for each of IDLE connections
 *   space     the address space of the client, once its connection is on the fast path
 *   steps     the instructions of one 64 B send, and of a receive that finds its bytes waiting
 *
 * It prints "name value" pairs. With FAST_PATH=lane or native, it fails unless the bytes took that path.
 */
#include "common.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>

enum { SOL_RDMA = 0x10000 };

/* From counts.so, if it is loaded. */
void counts_begin(void) __attribute__((weak));
void counts_print(long messages) __attribute__((weak));

static struct sockaddr_in address = {.sin_family = AF_INET};
static const char *test, *fast_path = "";
static char message[LARGE] __attribute__((aligned(4096))), answer[SMALL];
static int fd, set = -1, idle_count;
static size_t size = SMALL;

static bool is(const char *name)
{
    return !strcmp(test, name);
}

static int configured(int socket_fd)
{
    CHECK(socket_fd >= 0);
    CHECK(is("nagle") || !setsockopt(socket_fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    CHECK(set < 0 || !epoll_ctl(set, EPOLL_CTL_ADD, socket_fd, &(struct epoll_event){EPOLLIN, {.fd = socket_fd}}));
    return socket_fd;
}

static int next_ready(void)
{
    struct epoll_event event;
    CHECK(epoll_wait(set, &event, 1, -1) == 1);
    return event.data.fd;
}

/* Echoes, and returns the message's first byte. */
static char echo(int peer)
{
    get(peer, message, SMALL);
    put(peer, message, SMALL);
    return message[0];
}

static void serve(int listener)
{
    while (is("connects")) {
        CHECK((fd = accept(listener, NULL, NULL)) >= 0);
        echo(fd);
        CHECK(!close(fd));
    }
    while (is("short")) {
        fd = configured(accept(listener, NULL, NULL));
        for (ssize_t got; (got = read(fd, message, SMALL)); put(fd, message, got))
            CHECK(got > 0);
        CHECK(!close(fd));
    }
    /* Each connection echoes until its first zero. */
    for (int i = 0; i <= idle_count; i++)
        for (fd = configured(accept(listener, NULL, NULL)); echo(fd);)
            ;
    while (is("trips") || is("epoll") || is("steps") || is("idle") || is("space"))
        echo(set < 0 ? fd : next_ready());
    long total = 0;
    for (ssize_t got; (got = read(fd, message, LARGE)); total += got)
        CHECK(got > 0);
    put(fd, &total, sizeof total);
    pause();
}

/* The segments with data that the kernel has received and sent. TCP_INFO's byte counters include a lane's bytes. */
static long tcp_segments(void)
{
    unsigned info[40];
    CHECK(!getsockopt(fd, IPPROTO_TCP, TCP_INFO, info, &(socklen_t){sizeof info}));
    return (long)info[38] + info[39];
}

static void trip(void)
{
    message[SMALL - 1]++;
    put(fd, message, SMALL);
    CHECK(set < 0 || next_ready() == fd);
    get(fd, answer, SMALL);
    CHECK(answer[SMALL - 1] == message[SMALL - 1]);
}

static void dial(void)
{
    CHECK((fd = socket(AF_INET, SOCK_STREAM, 0)) >= 0 && !connect(fd, (void *)&address, sizeof address));
}

static bool trip_is_fast(void)
{
    bool wants_lane = !strcmp(fast_path, "lane");
    long before = wants_lane ? tcp_segments() : 0;
    trip();
    CHECK(strcmp(fast_path, "native") || !getsockopt(fd, SOL_RDMA, 0, &(int){0}, &(socklen_t){sizeof(int)}));
    return !wants_lane || tcp_segments() == before;
}

static void open_warm(void)
{
    dial();
    configured(fd);
    message[0] = 1;
    for (double end = seconds_now() + 20; !trip_is_fast();)
        CHECK(seconds_now() < end);
    message[0] = 0;
    trip();
}

static void write_one(void)
{
    put(fd, message, size);
}

static void connect_once(void)
{
    dial();
    trip();
    CHECK(!close(fd));
}

static long short_segments;

static void connect_for_twenty(void)
{
    dial();
    configured(fd);
    for (int i = 0; i < 20; i++)
        trip();
    short_segments += tcp_segments();
    CHECK(!close(fd));
}

/* With a lane, the clock starts once a link group exists. */
static void print_short(double seconds)
{
    if (!strcmp(fast_path, "lane"))
        open_warm(), close(fd);
    repeat(seconds / 10, connect_for_twenty);
    double start = seconds_now();
    short_segments = 0;
    long count = repeat(seconds, connect_for_twenty);
    CHECK(strcmp(fast_path, "lane") || short_segments < count * 10);
    printf("rate %.1f on_tcp %.2f\n", count / (seconds_now() - start), (double)short_segments / count);
}

/* Reads one of the sizes in /proc/self/status. */
static long status_kib(const char *name)
{
    char line[200];
    long kib = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        if (!strncmp(line, name, strlen(name)))
            kib = atol(line + strlen(name));
    return fclose(status), kib;
}

static volatile long steps;

static void count_step(int number)
{
    steps += number == SIGTRAP;
}

static long steps_of(void (*call)(void))
{
    steps = 0;
#ifdef __x86_64__
    __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() | 0x100);
    call();
    __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() & ~0x100UL);
#else
    call();
#endif
    return steps;
}

static void read_one(void)
{
    get(fd, answer, SMALL);
}

static int ascending(const void *a, const void *b)
{
    return *(const long *)a - *(const long *)b;
}

static void print_steps(void)
{
    enum { SAMPLES = 21 };
    long sends[SAMPLES], receives[SAMPLES];
    signal(SIGTRAP, count_step);
    for (int i = 0; i < SAMPLES; i++) {
        /* A lane in shared memory reads the clock unless it is busy. */
        for (int trips = address.sin_addr.s_addr == htonl(INADDR_LOOPBACK) ? 50 : 0; trips > 0; trips--)
            trip();
        sends[i] = steps_of(write_one);
        usleep(3000);
        receives[i] = steps_of(read_one);
    }
    qsort(sends, SAMPLES, sizeof *sends, ascending);
    qsort(receives, SAMPLES, sizeof *receives, ascending);
    printf("send %ld receive %ld\n", sends[SAMPLES / 2], receives[SAMPLES / 2]);
}

static void print_rate(double seconds)
{
    bool is_one_way = is("small") || is("nagle") || is("large");
    bool wants_lane = !strcmp(fast_path, "lane") && !is("connects");
    void (*step)(void) = is_one_way ? write_one : is("connects") ? connect_once : trip;
    long total, count = repeat(seconds / 10, step), warm = count, before = wants_lane ? tcp_segments() : 0;
    if (counts_begin)
        counts_begin();
    double start = seconds_now();
    count = repeat(seconds, step);
    CHECK(!wants_lane || tcp_segments() - before <= count * (long)size / 100);
    if (is_one_way) {
        CHECK(!shutdown(fd, SHUT_WR));
        get(fd, &total, sizeof total);
        CHECK(total == (warm + count) * (long)size);
    }
    printf("rate %.1f ", count / (seconds_now() - start));
    if (counts_print)
        counts_print(count);
    puts("");
}

int main(int argc, char **argv)
{
    int ready[2];
    CHECK(argc >= 6 && inet_aton(argv[2], &address.sin_addr) && !pipe(ready));
    test = argv[1], size = is("large") ? LARGE : SMALL, idle_count = argc > 6 ? atoi(argv[6]) : 0;
    fast_path = getenv("FAST_PATH") ?: "";
    pid_t server = fork_helper();
    pin(atoi(argv[server ? 5 : 4]));
    set = is("epoll") ? epoll_create1(0) : -1;
    if (!server) {
        int listener = socket(AF_INET, SOCK_STREAM, 0);
        CHECK(!bind(listener, (void *)&address, sizeof address) && !listen(listener, 128));
        CHECK(!getsockname(listener, (void *)&address, &(socklen_t){sizeof address}));
        put(ready[1], &address, sizeof address);
        serve(listener);
    }
    CHECK(!close(ready[1]));
    get(ready[0], &address, sizeof address);
    long first_kib = 0;
    for (int i = 0; i <= idle_count && !is("connects") && !is("short"); i++)
        open_warm(), first_kib = i ? first_kib : status_kib("VmPin:");
    if (is("idle"))
        printf("kib %.1f\n", (double)(status_kib("VmPin:") - first_kib) / idle_count);
    else if (is("space"))
        printf("bytes %ld\n", status_kib("VmSize:") * 1024);
    else if (is("short"))
        print_short(atof(argv[3]));
    else if (is("steps"))
        print_steps();
    else
        print_rate(atof(argv[3]));
    CHECK(!kill(server, SIGKILL) && waitpid(server, NULL, 0) == server && !fflush(stdout));
    _exit(0);
}
