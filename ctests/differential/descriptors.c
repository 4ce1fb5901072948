/* The operations that make, copy, configure and close descriptors. */
#include "worker.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/tcp.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

static int listener;

/* Puts a new descriptor in a slot. Its number is not reported, since any thread may hold the lowest for a moment. */
static long keep(int slot, int fd)
{
    if (fd >= 0)
        self->fds[slot] = fd;
    return MIN(fd, 0);
}

static struct sockaddr_in loopback(int port)
{
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static long do_listen(call *c)
{
    struct sockaddr_in address = loopback(c->argument);
    listener = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    return bind(listener, (struct sockaddr *)&address, sizeof address) ?: listen(listener, 1);
}

/* Returns the client's port. */
static long dial(call *c)
{
    struct sockaddr_in address = loopback(c->argument);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (keep(c->slot, fd) || connect(fd, (struct sockaddr *)&address, sizeof address))
        return -1;
    return getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) ?: ntohs(address.sin_port);
}

static long do_accept(call *c)
{
    return keep(c->slot, accept(listener, NULL, NULL)) ?: close(listener);
}

enum { BY_DUP, BY_FCNTL, BY_FCNTL_CLOEXEC, BY_DUP2, BY_DUP3 };

static long duplicate(call *c)
{
    /* Every slot has a number of its own for dup2, above those that are handed out in order. */
    int twin = TWIN(c->slot), target = 40 + twin;
    switch (c->argument) {
    case BY_DUP: return keep(twin, dup(c->fd));
    case BY_FCNTL: return keep(twin, fcntl(c->fd, F_DUPFD, 0));
    case BY_FCNTL_CLOEXEC: return keep(twin, fcntl(c->fd, F_DUPFD_CLOEXEC, 0));
    case BY_DUP2: return keep(twin, dup2(c->fd, target));
    default: return keep(twin, dup3(c->fd, target, O_CLOEXEC));
    }
}

enum { BY_CLOSE, BY_CLOSE_RANGE, BY_OVERWRITING, BY_SYSCALL, BY_ASSEMBLY };

static long do_close(call *c)
{
    self->fds[c->slot] = -1;
    switch (c->argument) {
    case BY_CLOSE: return close(c->fd);
    case BY_CLOSE_RANGE: return close_range(c->fd, c->fd, 0);
    case BY_OVERWRITING: return dup2(SCRATCH_FD, c->fd), close(c->fd);
    case BY_SYSCALL: return syscall(SYS_close, c->fd);
    default: return unseen_call(SYS_close, c->fd, 0, 0, 0, 0);
    }
}

/* Closes the socket past libc's close, opens a file at the same number, and returns how much of a record gets there. */
static long close_and_open(call *c)
{
    static const char record[] = "meant for the file";
    char path[32];
    int files[64], count = 0;
    struct stat about;
    snprintf(path, sizeof path, "/proc/self/fd/%d", SCRATCH_FD);
    do_close(c);
    do
        files[count] = open(path, O_WRONLY | O_TRUNC);
    while (files[count++] < c->fd && count < COUNT(files));
    add_detail(c, write(files[count - 1], record, sizeof record));
    while (count > 0)
        close(files[--count]);
    return fstat(SCRATCH_FD, &about) ?: about.st_size;
}

static long do_shutdown(call *c)
{
    end_state *end = &shared->ends[END_OF(c->slot)];
    end->has_shut_read |= c->argument != SHUT_WR;
    end->has_shut_write |= c->argument != SHUT_RD;
    return shutdown(c->fd, c->argument);
}

/* Sends the call's descriptor by SCM_RIGHTS, or receives one into its slot. */
static long move_rights(call *c, bool sends)
{
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(int))];
    } control = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1}, .msg_iovlen = 1,
                             .msg_control = &control, .msg_controllen = sizeof control};
    memcpy(CMSG_DATA(&control.header), &c->fd, sizeof c->fd);
    if ((sends ? sendmsg(PASS_OUT_FD, &message, 0) : recvmsg(PASS_IN_FD, &message, MSG_DONTWAIT)) < 0)
        return -1;
    memcpy(&c->fd, CMSG_DATA(&control.header), sizeof c->fd);
    return keep(c->slot, c->fd);
}

static long send_rights(call *c) { return move_rights(c, true); }
static long receive_rights(call *c) { return move_rights(c, false); }
static long set_descriptor_flags(call *c) { return fcntl(c->fd, F_SETFD, (int)c->argument); }
static long get_flags(call *c) { return fcntl(c->fd, c->argument); }

static long set_status_flags(call *c)
{
    shared->ends[END_OF(c->slot)].is_nonblocking = c->argument;
    return fcntl(c->fd, F_SETFL, (int)c->argument);
}

static long set_nonblocking(call *c)
{
    shared->ends[END_OF(c->slot)].is_nonblocking = c->argument;
    return ioctl(c->fd, FIONBIO, &(int){c->argument});
}

static long set_timeout(call *c, int name)
{
    struct timeval time = {c->argument / 1000, c->argument % 1000 * 1000};
    return setsockopt(c->fd, SOL_SOCKET, name, &time, sizeof time);
}

static long set_receive_timeout(call *c) { return set_timeout(c, SO_RCVTIMEO); }
static long set_new_receive_timeout(call *c) { return set_timeout(c, SO_RCVTIMEO_NEW); }
static long set_send_timeout(call *c) { return set_timeout(c, SO_SNDTIMEO); }
static long set_no_delay(call *c) { return setsockopt(c->fd, IPPROTO_TCP, TCP_NODELAY, &(int){c->argument}, sizeof(int)); }

static long set_low_water(call *c)
{
    shared->ends[END_OF(c->slot)].has_linger_or_low_water = true;
    return setsockopt(c->fd, SOL_SOCKET, SO_RCVLOWAT, &(int){c->argument}, sizeof(int));
}

static long set_linger(call *c)
{
    shared->ends[END_OF(c->slot)].has_linger_or_low_water = true;
    struct linger linger = {c->argument >= 0, MAX(c->argument, 0)};
    return setsockopt(c->fd, SOL_SOCKET, SO_LINGER, &linger, sizeof linger);
}

static long get_option(call *c)
{
    int words[4] = {0};
    socklen_t size = sizeof words;
    int status = getsockopt(c->fd, SOL_SOCKET, c->argument, words, &size);
    for (size_t i = 0; i < size / sizeof *words; i++)
        add_detail(c, words[i]);
    return status;
}

static long get_peer_name(call *c)
{
    struct sockaddr_in address;
    return getpeername(c->fd, (struct sockaddr *)&address, &(socklen_t){sizeof address});
}

/* Warm-ups differ in length, so the byte counts are reported less the bytes that the program wrote. */
static long get_tcp_info(call *c)
{
    struct tcp_info info = {0};
    long written = shared->ends[END_OF(c->slot)].written, peer_wrote = shared->ends[PEER(END_OF(c->slot))].written;
    int status = getsockopt(c->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    add_detail(c, info.tcpi_bytes_received - peer_wrote);
    add_detail(c, info.tcpi_bytes_sent - info.tcpi_bytes_retrans - written);
    add_detail(c, info.tcpi_bytes_acked - written);
    return status;
}

#define TIMES CHOICES({"1ms", 1}, {"none", 0}, {"1000s", 1000000}, {"negative", -1000})

const operation descriptor_operations[] = {
    {"dup", DESCRIPTORS, 6, ON_SOCKET | DUPLICATES, duplicate,
     CHOICES({"dup", BY_DUP}, {"F_DUPFD", BY_FCNTL}, {"F_DUPFD_CLOEXEC", BY_FCNTL_CLOEXEC}, {"dup2", BY_DUP2}, {"dup3", BY_DUP3})},
    {"close", DESCRIPTORS, 4, ON_SOCKET | CLOSES, do_close,
     CHOICES({"close", BY_CLOSE}, {"close_range", BY_CLOSE_RANGE}, {"dup2", BY_OVERWRITING}, {"syscall", BY_SYSCALL})},
    {"close_and_open", RAW_CLOSE, 2, ON_SOCKET | CLOSES | CLOSES_MANY | NEEDS_FILES, close_and_open,
     CHOICES({"syscall", BY_SYSCALL}, {"assembly", BY_ASSEMBLY})},
    {"shutdown", ENDING, 4, ON_SOCKET, do_shutdown, CHOICES(NAMED(SHUT_WR), NAMED(SHUT_RD), NAMED(SHUT_RDWR))},
    {"SO_LINGER", ENDING, 2, ON_SOCKET, set_linger, CHOICES({"0s", 0}, {"5s", 5}, {"off", -1})},
    {"getpeername", ENDING, 1, ON_SOCKET | OBSERVES, get_peer_name, NULL},
    {"F_SETFL", FLAGS, 4, ON_SOCKET, set_status_flags, CHOICES(NAMED(O_NONBLOCK), NAMED(0))},
    {"FIONBIO", FLAGS, 2, ON_SOCKET, set_nonblocking, CHOICES(NAMED(1), NAMED(0))},
    {"F_SETFD", FLAGS, 2, ON_SOCKET, set_descriptor_flags, CHOICES(NAMED(FD_CLOEXEC), NAMED(0))},
    {"fcntl", FLAGS, 1, ON_SOCKET | OBSERVES, get_flags, CHOICES(NAMED(F_GETFL), NAMED(F_GETFD))},
    {"SO_RCVTIMEO", OPTIONS, 3, ON_SOCKET, set_receive_timeout, TIMES},
    {"SO_RCVTIMEO_NEW", OPTIONS, 1, ON_SOCKET, set_new_receive_timeout, TIMES},
    {"SO_SNDTIMEO", OPTIONS, 1, ON_SOCKET, set_send_timeout, TIMES},
    {"TCP_NODELAY", OPTIONS, 1, ON_SOCKET, set_no_delay, CHOICES(NAMED(1), NAMED(0))},
    {"SO_RCVLOWAT", OPTIONS, 1, ON_SOCKET, set_low_water, CHOICES(NAMED(1), NAMED(10))},
    {"getsockopt", OPTIONS, 3, ON_SOCKET | OBSERVES, get_option,
     CHOICES(NAMED(SO_ERROR), NAMED(SO_LINGER), {"SO_RCVTIMEO", SO_RCVTIMEO}, NAMED(SO_RCVLOWAT), NAMED(SO_KEEPALIVE))},
    {"TCP_INFO", COUNTERS, 3, ON_SOCKET | OBSERVES, get_tcp_info, NULL},
    {"listen", INTERNAL, 0, 0, do_listen, NULL},
    {"dial", INTERNAL, 0, 0, dial, NULL},
    {"accept", INTERNAL, 0, 0, do_accept, NULL},
    {"send_rights", INTERNAL, 0, 0, send_rights, NULL},
    {"receive_rights", INTERNAL, 0, 0, receive_rights, NULL},
    {0},
};
