/*
 * A case states what Linux TCP does. The suite runs it on the kernel, which checks the statement, and
 * then on rsock. With USE_RSOCKETS the same source goes through the C API.
 */
#pragma once

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <rsock.h>

#include "time_scale.h"

#ifdef USE_RSOCKETS
#define socket rsocket
#define bind rbind
#define listen rlisten
#define accept raccept
#define connect rconnect
#define shutdown rshutdown
#define close rclose
#define read rread
#define readv rreadv
#define recv rrecv
#define recvfrom rrecvfrom
#define recvmsg rrecvmsg
#define write rwrite
#define writev rwritev
#define send rsend
#define sendto rsendto
#define sendmsg rsendmsg
#define poll rpoll
#define select rselect
#define getsockname rgetsockname
#define getpeername rgetpeername
#define getsockopt rgetsockopt
#define setsockopt rsetsockopt
#define fcntl rfcntl
#define epoll_create1 repoll_create
#define epoll_ctl repoll_ctl
#define epoll_wait repoll_wait
#endif

/* The flags of a case, which say in which modes it runs and what the runner requires of it. */
enum {
    RDMA_ONLY = 1,         /* The case needs native RDMA connections, since kernel TCP has no such behaviour. */
    USES_TCP = 2,          /* The case needs the preload to fall back to TCP, and must send TCP segments. */
    NO_DATA = 4,           /* The case sends no message over RDMA, so the device's counters need not move. */
    ANCHORED = 8,          /* The case needs a real TCP connection, so it runs on the kernel and on lanes. */
    LANE_ONLY = 16,        /* The case tests lanes themselves. */
    SHM_AS_ROOT = 32,      /* The case tests shared memory between users, so it needs root. */
    HAS_ORACLE = 64,       /* The case also makes TCP connections that bypass the hooks, to compare with. */
    NEEDS_URGENT = 128,    /* The case sends urgent data, which rsocket's protocol lacks. */
    SDP_ONLY = 256,
    RSOCKET_ONLY = 512,
    UDP = 1024,            /* The case uses datagrams, which the preload leaves alone unless a rule names UDP. */
    SHM_ONLY = 2048,
    LATE_LANE_ONLY = 4096, /* The case tests the lanes that default settings start once a connection is busy. */
};

void add_case(const char *name, void (*run)(void), int flags);

/* Defines a case and registers it with the runner. */
#define CASE(name, flags)                                    \
    static void name(void);                                  \
    __attribute__((constructor)) static void add_##name(void) \
    {                                                        \
        add_case(#name, name, flags);                        \
    }                                                        \
    static void name(void)

_Noreturn void fail(const char *file, int line, const char *what, long got, long wanted);

#define EQUAL(value, expected)                                     \
    do {                                                           \
        long got_ = (long)(value), wanted_ = (long)(expected);     \
        if (got_ != wanted_)                                       \
            fail(__FILE__, __LINE__, #value, got_, wanted_);       \
    } while (0)
#define CHECK(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, 0)
#define FAILS(call, error)                                         \
    do {                                                           \
        EQUAL(call, -1);                                           \
        if (errno != (error))                                      \
            fail(__FILE__, __LINE__, "errno of " #call, errno, error); \
    } while (0)

/* The limit on any wait for an event. It is long enough even under emulation. */
#define PATIENCE_MS scaled(20000)
#define ALL_EVENTS (POLLIN | POLLOUT | POLLRDHUP | POLLPRI)

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} address;

typedef struct {
    int client, server;
} pair;

/* Whether the mode under test is native connections, a lane of either kind, or an RDMA lane. */
extern bool on_rdma, on_lane, on_rdma_lane;
/* Whether the native connections use SDP. */
extern bool on_sdp;
/* The address under test, with port 0, and this host's IPv4 address. */
extern address host, host_v4;

socklen_t size_of(const address *a);
int port_of(const address *a);
address with_port(address a, int port);
address parse_address(const char *text);
bool same_address(address a, address b);
address local_name(int fd);
address peer_name(int fd);

int new_socket(void);
int listener_at(address a, int backlog);
int new_listener(void);
int connect_to(int fd, address a);
/* Returns a new socket that is connected to this listener. */
int dial(int listener);
/* Returns both ends of a new connection. If lanes are under test, both directions are already on the lane. */
pair new_pair(void);
/* Whether a few bytes go from one end to the other without the kernel's counters seeing them. */
bool takes_lane(int from, int to);
/* If lanes are under test, exchanges bytes until both directions take the lane. */
void reach_lane(pair p);
/* Returns a pair whose client has sent SENT bytes of its pattern, over any lane, and whose server has read READ. */
enum { READ = 1000, SENT = 6000 };
pair half_read_pair(void);
/* Returns one end of a new connection, on any lane. A child process calls `run` with the other end. */
int pair_with_child(void (*run)(int fd), pid_t *child);
/* Sends back everything that it receives, until the stream ends. */
void echo(int fd);
/* Checks that an echoing peer answers, and returns whether that took the lane both ways. */
bool echoes_on_lane(int fd);
/* Fills in the Unix socket name of this IPv4 connection's rendezvous on one host, and returns its length. */
socklen_t rendezvous_name(int fd, struct sockaddr_un *name);
/* Bytes that the kernel has received on this socket. */
long tcp_received(int fd);
address unused_port(void);

void set_int(int fd, int level, int name, int value);
int get_int(int fd, int level, int name);
void set_timeout(int fd, int name, int ms);
void set_nonblocking(int fd);
/* Returns the events that poll reports now. */
int events_now(int fd);
/* Waits until poll reports one of `events`, and returns what it reports. */
int await(int fd, int events);

/* Sends the text. */
void say(int fd, const char *text);
/* Receives as many bytes as the text has, and checks that they are the text. */
void hear(int fd, const char *text);

/* Each direction of each connection has a pattern of bytes of its own, in which every offset is recognisable. */
typedef uint32_t pattern;
/* Each of these two asks the socket for its addresses. */
pattern pattern_sent_by(int fd);
pattern pattern_received_by(int fd);
void copy_pattern(pattern which, size_t start, void *into, size_t len);
void check_pattern(pattern which, size_t start, const void *got, size_t len);
void send_pattern(int fd, size_t start, size_t len);
/* Reads and checks what the peer sent with send_pattern. */
void expect_pattern(int fd, size_t start, size_t len);
/* Reads and checks this end's own pattern, from a peer that echoes. */
void expect_echoed_pattern(int fd, size_t start, size_t len);
/* The runner calls this at the start of each case. */
void forget_patterns(void);
/* Sends the pattern until the socket would block, and returns the number of bytes sent. */
size_t fill(int fd);

void sleep_ms(int ms);
double now_ms(void);
pthread_t spawn(void *(*run)(void *), int fd);
void *join(pthread_t thread);
/* Returns once the thread has blocked. */
void await_asleep(pthread_t thread);
void expect_exit(pid_t child, int status);
int count_descriptors(void);
/* Returns the number that the scanf format finds on a line of the file. */
long number_in(const char *path, const char *format);
/* Returns how many packets Soft-RoCE has sent, not counting those that set up connections. */
int is_iwarp(void);
long rdma_messages(void);
#define FD(argument) ((int)(long)(argument))
