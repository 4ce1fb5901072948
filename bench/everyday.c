/*
 * Requests and replies as services make them: with pauses, on short connections, and on whichever core is free.
 *
 *   everyday [OPTION...] IPV4_ADDRESS FIRST_PORT SECONDS
 *
 *   -p PAIRS     so many client processes, each with its own server process and port (1)
 *   -n REQUESTS  the client opens a new connection after so many requests (never)
 *   -g MICROS    the client sleeps for so long after each reply (0)
 *   -w MICROS    the server computes for so long before each reply (0)
 *   -q BYTES     the size of a request (100)
 *   -r BYTES     the size of a reply (100)
 *   -s           the server replies by sendfile
 *   -f           the server forks for each connection
 *   -e           the server waits in epoll
 *
 * It prints "name value" pairs: the requests in a second, the CPU microseconds of all processes for each request,
 * the median and 99th percentile of a request's microseconds, and the number of requests.
 */
#include "common.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/time.h>

enum { MOST_PAIRS = 64, MOST_BYTES = 16 << 20, MOST_SAMPLES = 4 << 20 };

static int pairs = 1, per_connection, gap_micros, work_micros, request_size = 100, reply_size = 100;
static bool uses_sendfile, uses_fork, uses_epoll;
static char message[MOST_BYTES];
static int reply_file;

/* All processes share this. If there are more requests than samples, the latest are kept. */
static struct {
    atomic_bool client_is_done[MOST_PAIRS];
    atomic_long requests;
    float latency_micros[MOST_SAMPLES];
} *shared;

static int without_delay(int fd)
{
    CHECK(fd >= 0 && !setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    return fd;
}

/* Waits for the children that have ended or, without WNOHANG, for all. That adds their CPU time to this process's. */
static void reap(int options)
{
    for (int status; waitpid(-1, &status, options) > 0;)
        CHECK(status == 0);
}

static double thread_micros(void)
{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

/* Answers one request. Returns false if the client has closed the connection instead. */
static bool answer(int fd)
{
    ssize_t got = read(fd, message, request_size);
    CHECK(got >= 0);
    if (!got)
        return false;
    get(fd, message + got, request_size - got);
    if (work_micros)
        for (double end = thread_micros() + work_micros; thread_micros() < end;)
            ;
    if (uses_sendfile)
        for (off_t offset = 0; offset < reply_size;)
            CHECK(sendfile(fd, reply_file, &offset, reply_size - offset) > 0);
    else
        put(fd, message, reply_size);
    return true;
}

static void answer_all(int fd)
{
    while (answer(fd))
        ;
}

/* Returns -1 for the empty connection by which a client that is done wakes its server. */
static int next_connection(int listener, int pair)
{
    int fd = accept(listener, NULL, NULL);
    return shared->client_is_done[pair] ? -1 : without_delay(fd);
}

static void serve_blocking(int listener, int pair)
{
    for (int fd; (fd = next_connection(listener, pair)) >= 0;) {
        answer_all(fd);
        CHECK(!close(fd));
    }
}

static void serve_forking(int listener, int pair)
{
    for (int fd; (fd = next_connection(listener, pair)) >= 0;) {
        pid_t child = fork();
        CHECK(child >= 0 && !close(child ? fd : listener));
        if (!child) {
            answer_all(fd);
            CHECK(!close(fd));
            exit(0);
        }
        reap(WNOHANG);
    }
    reap(0);
}

static void watch(int set, int fd)
{
    CHECK(!epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}));
}

static void serve_by_epoll(int listener, int pair)
{
    int set = epoll_create1(0);
    watch(set, listener);
    for (struct epoll_event event;;) {
        CHECK(epoll_wait(set, &event, 1, -1) == 1);
        if (event.data.fd == listener) {
            int fd = next_connection(listener, pair);
            if (fd < 0)
                return;
            watch(set, fd);
        } else if (!answer(event.data.fd)) {
            CHECK(!close(event.data.fd));
        }
    }
}

static void serve(int listener, int pair)
{
    if (uses_sendfile) {
        CHECK((reply_file = memfd_create("reply", 0)) >= 0);
        put(reply_file, message, reply_size);
    }
    (uses_epoll ? serve_by_epoll : uses_fork ? serve_forking : serve_blocking)(listener, pair);
}

static int dial(const struct sockaddr_in *server)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(fd >= 0 && !connect(fd, (const void *)server, sizeof *server));
    return fd;
}

/* Makes one request, and returns the time of its reply. The latency leaves out the connect and the pause. */
static double ask(int fd)
{
    double start = seconds_now();
    put(fd, message, request_size);
    get(fd, message, reply_size);
    double end = seconds_now();
    shared->latency_micros[shared->requests++ % MOST_SAMPLES] = (end - start) * 1e6;
    if (gap_micros)
        usleep(gap_micros);
    return end;
}

static void run_client(const struct sockaddr_in *server, int pair, double deadline)
{
    for (bool has_time = true; has_time;) {
        int fd = without_delay(dial(server));
        for (long made = 0; has_time && (!per_connection || made < per_connection); made++)
            has_time = ask(fd) < deadline;
        CHECK(!close(fd));
    }
    shared->client_is_done[pair] = true;
    CHECK(!close(dial(server)));
}

static void start_pair(const struct sockaddr_in *address, int pair, double deadline)
{
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    CHECK(!bind(listener, (const void *)address, sizeof *address) && !listen(listener, 128));
    if (!fork_helper()) {
        serve(listener, pair);
        exit(0);
    }
    CHECK(!close(listener));
    if (!fork_helper()) {
        run_client(address, pair, deadline);
        exit(0);
    }
}

static int ascending(const void *a, const void *b)
{
    float left = *(const float *)a, right = *(const float *)b;
    return (left > right) - (left < right);
}

static void print_results(double seconds)
{
    struct rusage usage;
    struct timeval cpu;
    CHECK(!getrusage(RUSAGE_CHILDREN, &usage));
    timeradd(&usage.ru_utime, &usage.ru_stime, &cpu);
    long requests = shared->requests, samples = requests < MOST_SAMPLES ? requests : MOST_SAMPLES;
    float *micros = shared->latency_micros;
    qsort(micros, samples, sizeof *micros, ascending);
    printf("rate %.2f cpu %.3f ", requests / seconds, (cpu.tv_sec * 1e6 + cpu.tv_usec) / requests);
    printf("p50 %.2f p99 %.2f requests %ld\n", micros[samples / 2], micros[samples * 99 / 100], requests);
}

static void read_options(int argc, char **argv)
{
    for (int option; (option = getopt(argc, argv, "p:n:g:w:q:r:sfe")) != -1;)
        switch (option) {
        case 'p': pairs = atoi(optarg); break;
        case 'n': per_connection = atoi(optarg); break;
        case 'g': gap_micros = atoi(optarg); break;
        case 'w': work_micros = atoi(optarg); break;
        case 'q': request_size = atoi(optarg); break;
        case 'r': reply_size = atoi(optarg); break;
        case 's': uses_sendfile = true; break;
        case 'f': uses_fork = true; break;
        case 'e': uses_epoll = true; break;
        default: exit(2);
        }
    CHECK(pairs > 0 && pairs <= MOST_PAIRS && per_connection >= 0 && gap_micros >= 0 && !(uses_fork && uses_epoll));
    CHECK(request_size > 0 && request_size <= MOST_BYTES && reply_size > 0 && reply_size <= MOST_BYTES);
}

int main(int argc, char **argv)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    read_options(argc, argv);
    CHECK(argc - optind == 3 && inet_aton(argv[optind], &address.sin_addr));
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    double start = seconds_now(), deadline = start + atof(argv[optind + 2]);
    for (int pair = 0; pair < pairs; pair++) {
        address.sin_port = htons(atoi(argv[optind + 1]) + pair);
        start_pair(&address, pair, deadline);
    }
    reap(0);
    print_results(seconds_now() - start);
}
