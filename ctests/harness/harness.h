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

enum {
    RDMA_ONLY = 1, /* the kernel has no such behaviour */
    USES_TCP = 2,  /* it needs the preload's TCP fall-back, and must send TCP segments */
    NO_DATA = 4,   /* it makes no RDMA connection that carries a message */
    ANCHORED = 8,  /* it needs a TCP connection underneath: for the kernel and for lanes */
    LANE_ONLY = 16, /* it is about lanes themselves */
    SHM_AS_ROOT = 32, /* it is about shared memory, and needs other users */
    HAS_ORACLE = 64,  /* it makes TCP connections of its own, past the hooks, to compare with */
    NEEDS_URGENT = 128, /* not for rsocket's protocol */
    SDP_ONLY = 256,
    RSOCKET_ONLY = 512,
    UDP = 1024, /* under the preload it is the kernel's, unless the settings' file names UDP */
    SHM_ONLY = 2048,
    LATE_LANE_ONLY = 4096, /* it is about the lanes that default settings bring, once a connection is busy */
};

void add_case(const char *name, void (*run)(void), int flags);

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

/* Long enough for anything that is going to happen, even under emulation. */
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

/* Native connections; a lane of either kind; an RDMA lane. */
extern bool on_rdma, on_lane, on_rdma_lane;
/* Native connections speak SDP. */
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
int dial(int listener);
/* With lanes, both directions are on one. */
pair new_pair(void);
/* Whether a few bytes go from one end to the other without the kernel's counters seeing them. */
bool takes_lane(int from, int to);
/* Sends to and fro until that is so both ways, if lanes are under test. */
void reach_lane(pair p);
/* A pair whose server has read the pattern up to READ, and has it up to SENT waiting; on the lane, if any. */
enum { READ = 1000, SENT = 6000 };
pair half_read_pair(void);
/* A connected socket, on a lane if any, whose other end a child process passes to `run`. */
int pair_with_child(void (*run)(int fd), pid_t *child);
/* Sends back all that comes. */
void echo(int fd);
/* Checks that an echoing peer answers, and returns whether that took the lane both ways. */
bool echoes_on_lane(int fd);
/* Where the ends of this IPv4 connection meet on one host. Returns the length of the name. */
socklen_t meeting_name(int fd, struct sockaddr_un *name);
/* Bytes that the kernel has received on this socket. */
long tcp_received(int fd);
address unused_port(void);

void set_int(int fd, int level, int name, int value);
int get_int(int fd, int level, int name);
void set_timeout(int fd, int name, int ms);
void set_nonblocking(int fd);
/* Readiness now, and once one of `events` holds. */
int events_now(int fd);
int await(int fd, int events);

void say(int fd, const char *text);
void hear(int fd, const char *text);

/* Each direction of each connection has a pattern of bytes of its own, in which every offset is recognisable. */
typedef uint32_t pattern;
/* Each of these two asks the socket for its addresses. */
pattern pattern_sent_by(int fd);
pattern pattern_received_by(int fd);
void copy_pattern(pattern which, size_t start, void *into, size_t len);
void check_pattern(pattern which, size_t start, const void *got, size_t len);
void send_pattern(int fd, size_t start, size_t len);
/* Reads what the peer sent with send_pattern; or what this end sent, from a peer that echoes. */
void expect_pattern(int fd, size_t start, size_t len);
void expect_echoed_pattern(int fd, size_t start, size_t len);
/* The runner calls this at the start of each case. */
void forget_patterns(void);
/* Sends the pattern until no more fits; returns how much did. */
size_t fill(int fd);

void sleep_ms(int ms);
double now_ms(void);
pthread_t spawn(void *(*run)(void *), int fd);
void *join(pthread_t thread);
/* Returns once the thread has blocked. */
void await_asleep(pthread_t thread);
void expect_exit(pid_t child, int status);
int count_descriptors(void);
/* The number that `format` finds on some line of a file. */
long number_in(const char *path, const char *format);
/* Packets that rxe has sent for connections, their set-up aside. */
long rdma_messages(void);
#define FD(argument) ((int)(long)(argument))
