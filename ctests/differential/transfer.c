/* The operations that write and read. Each byte that is read is checked against its stream's pattern. */
#include "worker.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>

enum { PARTS = 4, GUARD_BYTE = 0xa5 };
static unsigned char inbox[LARGEST + 1];

static long pattern_offset(int writing_end, long position)
{
    return (writing_end * (PATTERN_PERIOD / ENDS) + position) % PATTERN_PERIOD;
}

const unsigned char *outgoing(const call *c)
{
    return pattern + pattern_offset(END_OF(c->slot), shared->ends[END_OF(c->slot)].written);
}

static long wrote(const call *c, long count)
{
    shared->ends[END_OF(c->slot)].written += MAX(count, 0);
    return count;
}

/* Clears the inbox for a read, and tells the conductor whether a time-out will soon end that read. */
static unsigned char *prepare_read(const call *c)
{
    struct timeval limit = {0};
    unseen_call(SYS_getsockopt, c->fd, SOL_SOCKET, SO_RCVTIMEO, (long)&limit, (long)&(socklen_t){sizeof limit});
    self->call_times_out = limit.tv_sec == 0 && limit.tv_usec > 0;
    return memset(inbox, GUARD_BYTE, c->size + 1);
}

static long received(call *c, long count, int flags)
{
    end_state *end = &shared->ends[END_OF(c->slot)];
    long copied = flags & MSG_TRUNC ? 0 : MIN(MAX(count, 0), c->size);
    const unsigned char *expected = pattern + pattern_offset(PEER(END_OF(c->slot)), end->consumed);
    c->result.has_wrong_bytes |= memcmp(inbox, expected, copied) || inbox[copied] != GUARD_BYTE;
    if (!(flags & MSG_PEEK))
        end->consumed += MAX(count, 0);
    return count;
}

/* Cuts a buffer into uneven parts, one of them empty. */
static struct iovec *split(struct iovec *parts, const unsigned char *bytes, int size)
{
    int cuts[PARTS + 1] = {0, size / 7, size / 7, size / 2, size};
    for (int i = 0; i < PARTS; i++)
        parts[i] = (struct iovec){(void *)(bytes + cuts[i]), cuts[i + 1] - cuts[i]};
    return parts;
}
#define SPLIT(bytes, size) split((struct iovec[PARTS]){{0}}, bytes, size)

static long do_write(call *c)
{
    return wrote(c, write(c->fd, outgoing(c), c->size));
}

static long do_send(call *c)
{
    return wrote(c, send(c->fd, outgoing(c), c->size, c->argument));
}

static long do_sendto(call *c)
{
    return wrote(c, sendto(c->fd, outgoing(c), c->size, c->argument, NULL, 0));
}

static long do_writev(call *c)
{
    return wrote(c, writev(c->fd, SPLIT(outgoing(c), c->size), PARTS));
}

static long do_pwritev2(call *c)
{
    return wrote(c, pwritev2(c->fd, SPLIT(outgoing(c), c->size), PARTS, -1, c->argument));
}

static long do_sendmsg(call *c)
{
    struct msghdr message = {.msg_iov = SPLIT(outgoing(c), c->size), .msg_iovlen = PARTS};
    return wrote(c, sendmsg(c->fd, &message, c->argument));
}

static long do_sendmmsg(call *c)
{
    struct iovec *parts = SPLIT(outgoing(c), c->size);
    struct mmsghdr messages[] = {{.msg_hdr = {.msg_iov = parts, .msg_iovlen = 2}},
                                 {.msg_hdr = {.msg_iov = parts + 2, .msg_iovlen = 2}}};
    int count = sendmmsg(c->fd, messages, COUNT(messages), c->argument);
    for (int i = 0; i < count; i++)
        add_detail(c, wrote(c, messages[i].msg_len));
    return count;
}

static long do_sendfile(call *c)
{
    off_t start = outgoing(c) - pattern, offset = start;
    bool has_offset = c->argument;
    lseek(PATTERN_FD, has_offset ? 0 : start, SEEK_SET);
    long count = wrote(c, sendfile(c->fd, PATTERN_FD, has_offset ? &offset : NULL, c->size));
    add_detail(c, offset - start);
    add_detail(c, lseek(PATTERN_FD, 0, SEEK_CUR) - (has_offset ? 0 : start));
    return count;
}

/* Opens a stream on a duplicate, so that fclose leaves the socket open. With no buffer it cannot read ahead. */
static FILE *open_stream(const call *c, const char *mode)
{
    FILE *stream = fdopen(dup(c->fd), mode);
    if (stream)
        setvbuf(stream, NULL, _IONBF, 0);
    return stream;
}

static long close_stream(call *c, FILE *stream, long count)
{
    c->result.error = ferror(stream) ? errno : 0;
    add_detail(c, feof(stream));
    fclose(stream);
    return count;
}

static long do_fwrite(call *c)
{
    FILE *stream = open_stream(c, "w");
    return stream ? close_stream(c, stream, wrote(c, fwrite(outgoing(c), 1, c->size, stream))) : -1;
}

static long do_fread(call *c)
{
    FILE *stream = open_stream(c, "r");
    return stream ? close_stream(c, stream, received(c, fread(prepare_read(c), 1, c->size, stream), 0)) : -1;
}

static long do_read(call *c)
{
    return received(c, read(c->fd, prepare_read(c), c->size), 0);
}

static long do_recv(call *c)
{
    return received(c, recv(c->fd, prepare_read(c), c->size, c->argument), c->argument);
}

static long do_recvfrom(call *c)
{
    struct sockaddr_storage from;
    socklen_t size = sizeof from;
    long count = recvfrom(c->fd, prepare_read(c), c->size, c->argument, (struct sockaddr *)&from, &size);
    add_detail(c, size);
    return received(c, count, c->argument);
}

static long do_readv(call *c)
{
    return received(c, readv(c->fd, SPLIT(prepare_read(c), c->size), PARTS), 0);
}

static long do_preadv2(call *c)
{
    return received(c, preadv2(c->fd, SPLIT(prepare_read(c), c->size), PARTS, -1, c->argument), 0);
}

static long do_recvmsg(call *c)
{
    char control[64];
    struct msghdr message = {.msg_iov = SPLIT(prepare_read(c), c->size), .msg_iovlen = PARTS,
                             .msg_control = control, .msg_controllen = sizeof control};
    long count = recvmsg(c->fd, &message, c->argument);
    add_detail(c, message.msg_flags);
    add_detail(c, message.msg_controllen);
    return received(c, count, c->argument);
}

static long do_recvmmsg(call *c)
{
    struct mmsghdr message = {.msg_hdr = {.msg_iov = SPLIT(prepare_read(c), c->size), .msg_iovlen = PARTS}};
    return received(c, recvmmsg(c->fd, &message, 1, c->argument, NULL) == 1 ? (long)message.msg_len : -1, c->argument);
}

/* Writes until the socket is full. How much that takes is the socket's own affair, so only the errno is reported. */
static long fill(call *c)
{
    while (wrote(c, send(c->fd, outgoing(c), c->argument, MSG_DONTWAIT | MSG_NOSIGNAL)) > 0)
        continue;
    return -1;
}

/* Says whether a failed call should be made again, after waiting until the socket is ready for it. */
static bool awaits_retry(const call *c, short event)
{
    return errno == EINTR || (errno == EAGAIN && (poll(&(struct pollfd){c->fd, event, 0}, 1, -1) == 1 || errno == EINTR));
}

/* Writes more than any buffer holds, and so blocks until the peer drains it. The peer is told the total beforehand. */
static long flood(call *c)
{
    enum { FLOOD_SIZE = 16 << 20 };
    long position = shared->ends[END_OF(c->slot)].written, goal = position + wrote(c, FLOOD_SIZE);
    /* The call does not count as blocked until a small first write has returned, since that may wait for a lane. */
    self->call_times_out = true;
    while (position < goal) {
        long size = self->call_times_out ? 100 : MIN(goal - position, LARGEST);
        long count = send(c->fd, pattern + pattern_offset(END_OF(c->slot), position), size, c->argument | MSG_NOSIGNAL);
        self->call_times_out = false;
        if (count < 0 && !awaits_retry(c, POLLOUT))
            return -1;
        position += MAX(count, 0);
    }
    return 0;
}

/* Reads all that the peer has written, in pieces of any size. It returns 1, or 0 if the stream ends too soon. */
static long drain(call *c)
{
    end_state *end = &shared->ends[END_OF(c->slot)], *peer = &shared->ends[PEER(END_OF(c->slot))];
    while (end->consumed < peer->written) {
        c->size = MIN(peer->written - end->consumed, 100000);
        long count = received(c, recv(c->fd, prepare_read(c), c->size, c->argument), 0);
        if (count == 0 || (count < 0 && !awaits_retry(c, POLLIN)))
            return count;
    }
    peer->is_congested = false;
    return 1;
}

/* The two halves of a warm-up. They make one call for each byte, since calls are what makes a connection busy. */
static long write_singly(call *c)
{
    for (int i = 0; i < c->size; i++)
        if (wrote(c, send(c->fd, outgoing(c), 1, MSG_NOSIGNAL)) != 1)
            return -1;
    return 0;
}

static long read_singly(call *c)
{
    int count = c->size;
    c->size = 1;
    for (int i = 0; i < count; i++)
        if (received(c, recv(c->fd, prepare_read(c), 1, MSG_DONTWAIT), 0) != 1)
            return -1;
    return 0;
}

#define SEND_FLAGS CHOICES(NAMED(0), NAMED(MSG_DONTWAIT), NAMED(MSG_NOSIGNAL), NAMED(MSG_DONTWAIT|MSG_NOSIGNAL), NAMED(MSG_EOR))
#define RECEIVE_FLAGS CHOICES(NAMED(MSG_DONTWAIT), NAMED(0), NAMED(MSG_WAITALL), NAMED(MSG_PEEK), NAMED(MSG_PEEK|MSG_DONTWAIT), \
    NAMED(MSG_WAITALL|MSG_DONTWAIT), NAMED(MSG_TRUNC|MSG_DONTWAIT), NAMED(MSG_PEEK|MSG_WAITALL))
#define VECTOR_FLAGS CHOICES(NAMED(0), NAMED(RWF_NOWAIT))
enum { WRITE = ON_SOCKET | SIZED | WRITES, READ = ON_SOCKET | SIZED | READS | MAY_BLOCK };

const operation transfer_operations[] = {
    {"write", BASIC, 14, WRITE, do_write, NULL},
    {"send", BASIC, 12, WRITE, do_send, SEND_FLAGS},
    {"sendto", BASIC, 2, WRITE, do_sendto, SEND_FLAGS},
    {"writev", VECTORS, 4, WRITE, do_writev, NULL},
    {"pwritev2", VECTORS, 1, WRITE, do_pwritev2, VECTOR_FLAGS},
    {"sendmsg", VECTORS, 4, WRITE, do_sendmsg, SEND_FLAGS},
    {"sendmmsg", VECTORS, 1, WRITE | PIECEMEAL, do_sendmmsg, SEND_FLAGS},
    {"sendfile", FILES, 6, WRITE | PIECEMEAL, do_sendfile, CHOICES({"offset", true}, {"position", false})},
    {"fwrite", STDIO, 2, WRITE | NEEDS_FILES, do_fwrite, NULL},
    {"read", BASIC, 7, READ, do_read, NULL},
    {"recv", BASIC, 14, READ, do_recv, RECEIVE_FLAGS},
    {"recvfrom", BASIC, 2, READ, do_recvfrom, RECEIVE_FLAGS},
    {"readv", VECTORS, 3, READ, do_readv, NULL},
    {"preadv2", VECTORS, 1, READ, do_preadv2, VECTOR_FLAGS},
    {"recvmsg", VECTORS, 4, READ, do_recvmsg, RECEIVE_FLAGS},
    {"recvmmsg", VECTORS, 1, READ, do_recvmmsg, RECEIVE_FLAGS},
    {"fread", STDIO, 3, READ | NEEDS_FILES, do_fread, NULL},
    {"fill", CONGESTION, 3, ON_SOCKET | WRITES | CONGESTS, fill, CHOICES(NAMED(4096), NAMED(300000))},
    {"flood", CONGESTION, 3, ON_SOCKET | WRITES | CONGESTS | MAY_BLOCK | NEEDS_FILES, flood, CHOICES(NAMED(0), NAMED(MSG_DONTWAIT))},
    {"drain", CONGESTION, 0, ON_SOCKET | READS | NEEDS_FILES, drain, CHOICES(NAMED(0), NAMED(MSG_DONTWAIT), NAMED(MSG_WAITALL))},
    {"write_singly", INTERNAL, 0, WRITE, write_singly, NULL},
    {"read_singly", INTERNAL, 0, READ, read_singly, NULL},
    {0},
};
