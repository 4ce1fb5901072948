/* Checks that rsock keeps rdma-core from harming the program in which it runs.
 *
 *   rdma-guest ADDRESS handler            socket calls in a signal handler never reach malloc or free
 *   rdma-guest ADDRESS stdio              no descriptor of rdma-core's takes a closed 0, 1 or 2
 *   rdma-guest ADDRESS loader LIBRARY     loading rdma-core does not deadlock with a constructor and a fork
 *
 * Run it under the preload, with an RDMA transport. LIBRARY is this file, built with -DCONSTRUCTOR. */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef CONSTRUCTOR
extern sem_t in_constructor, forking;

/* The loader's lock is held all the while. The pause lets the fork get as far as it can. */
__attribute__((constructor)) static void call_a_hook(void)
{
    sem_post(&in_constructor);
    sem_wait(&forking);
    usleep(500000);
    close(socket(AF_INET, SOCK_STREAM, 0));
}
#else
sem_t in_constructor, forking;
static int report = 2;
static struct sockaddr_in host = {.sin_family = AF_INET};

static _Noreturn void die(const char *what)
{
    syscall(SYS_write, report, what, strlen(what));
    syscall(SYS_write, report, " failed\n", 8);
    abort();
}

#define CHECK(condition) ((condition) ? (void)0 : die(#condition))

static __thread volatile bool is_in_handler;
static volatile bool is_stdio_closed;

/* rdma-core and the loader allocate right after they open a descriptor, so this sees those too. */
static void watch_allocation(void)
{
    int saved_errno = errno;
    CHECK(!is_in_handler);
    for (int fd = 0; is_stdio_closed && fd <= 2; fd++) {
        long flags = syscall(SYS_fcntl, fd, F_GETFL);
        CHECK(flags < 0 || flags & O_PATH);
    }
    errno = saved_errno;
}

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), __libc_free(void *);

void *malloc(size_t size)
{
    watch_allocation();
    return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    watch_allocation();
    return __libc_calloc(count, size);
}

void free(void *block)
{
    if (block)
        watch_allocation();
    __libc_free(block);
}

static long rdma_packets(void)
{
    char text[32] = "";
    usleep(20000); /* The kernel caches the counter for 10 ms. */
    int fd = open("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts", O_RDONLY);
    CHECK(read(fd, text, sizeof text - 1) > 0 && !close(fd));
    return atol(text);
}

static int listener, client, server, connecting;
static struct sockaddr_in address;

static void listen_and_connect(void)
{
    socklen_t len = sizeof address;
    CHECK(!bind(listener, (void *)&host, sizeof host) && !listen(listener, 4));
    CHECK(!getsockname(listener, (void *)&address, &len) && !connect(client, (void *)&address, len));
}

/* Returns once the device, rather than TCP, carries the connection. */
static void reach_rdma(void)
{
    for (long packets = 0; packets < 40;) {
        char byte;
        long before = rdma_packets();
        for (int trip = 0; trip < 20; trip++)
            CHECK(write(client, "x", 1) == 1 && read(server, &byte, 1) == 1 && write(server, "y", 1) == 1 &&
                  read(client, &byte, 1) == 1);
        packets = rdma_packets() - before;
    }
}

static void connect_pair(void)
{
    listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    listen_and_connect();
    CHECK((server = accept(listener, NULL, NULL)) >= 0);
    reach_rdma();
}

/* Bulk would make the buffers grow, or shrink again, outside a handler. */
static void transfer(void)
{
    static char sent[100000], got[sizeof sent];
    for (int round = 1; round <= 3; round++) {
        memset(sent, round, sizeof sent);
        for (size_t written = 0, taken = 0; taken < sizeof sent;) {
            ssize_t len = send(client, sent + written, sizeof sent - written, MSG_DONTWAIT);
            written += len > 0 ? len : 0;
            len = recv(server, got + taken, sizeof got - taken, MSG_DONTWAIT);
            taken += len > 0 ? len : 0;
            usleep(len > 0 ? 0 : 1000);
        }
        CHECK(!memcmp(sent, got, sizeof sent));
    }
}

static void use_sockets(int number)
{
    char byte;
    is_in_handler = true;
    transfer();
    CHECK(!shutdown(client, SHUT_WR) && read(server, &byte, 1) == 0);
    if (number == SIGUSR2)
        _exit(0);
    CHECK(!close(connecting) && !close(server) && read(client, &byte, 1) == 0);
    /* The connection has ended by now, so this close lets go of its buffers. */
    usleep(300000);
    CHECK(!close(client) && !close(listener));
    is_in_handler = false;
}

static void calls_in_handler(void)
{
    signal(SIGUSR1, use_sockets);
    signal(SIGUSR2, use_sockets);
    connect_pair();
    connecting = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    struct sockaddr_in absent = address;
    absent.sin_addr.s_addr ^= htonl(64);
    CHECK(connect(connecting, (void *)&absent, sizeof absent) < 0 && errno == EINPROGRESS);
    raise(SIGUSR1);
    connect_pair();
    raise(SIGUSR2);
}

static void closed_stdio(void)
{
    report = dup(2);
    listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!close(0) && !close(1) && !close(2));
    is_stdio_closed = true;
    listen_and_connect();
    is_stdio_closed = false;
}

static void *open_library(void *path)
{
    CHECK(dlopen(path, RTLD_NOW));
    return NULL;
}

static void *use_rdma(void *unused)
{
    connect_pair();
    return unused;
}

static void constructor_and_fork(char *library)
{
    pthread_t opener, user;
    CHECK(!sem_init(&in_constructor, 0, 0) && !sem_init(&forking, 0, 0));
    CHECK(!pthread_create(&opener, NULL, open_library, library) && !sem_wait(&in_constructor));
    CHECK(!pthread_create(&user, NULL, use_rdma, NULL));
    sleep(1); /* That thread should now be waiting for the loader. */
    sem_post(&forking);
    if (!fork())
        _exit(0);
    CHECK(wait(NULL) > 0 && !pthread_join(opener, NULL) && !pthread_join(user, NULL));
}

int main(int count, char **arguments)
{
    CHECK(count >= 3 && inet_pton(AF_INET, arguments[1], &host.sin_addr) == 1);
    if (!strcmp(arguments[2], "handler"))
        calls_in_handler();
    else if (!strcmp(arguments[2], "stdio"))
        closed_stdio();
    else if (!strcmp(arguments[2], "loader") && count == 4)
        constructor_and_fork(arguments[3]);
    else
        die("reading the arguments");
}
#endif
