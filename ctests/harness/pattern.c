/* The bytes that the cases send. Each direction of each connection has a pattern of its own, which never repeats. */
#include "harness.h"

#include <sys/mman.h>

enum { PORTS = 65536, CHUNK = 65536 };

/* For each port, the port at the other end of its latest connection. All processes of a case share this table. */
static _Atomic uint16_t *last_peer_of;

void forget_patterns(void)
{
    last_peer_of = mmap(NULL, PORTS * sizeof *last_peer_of, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(last_peer_of != MAP_FAILED);
}

/*
 * A pattern is named by the sender's port and the receiver's, which belong to the socket and so follow it through
 * dup, fork, exec and passing. getpeername fails once a connection has ended. SO_PEERNAME still answers then, unless
 * the connection was native or rsock reset it, and the table covers those.
 */
static pattern pattern_of(int fd, bool is_outgoing)
{
    int saved_errno = errno;
    address local = local_name(fd), peer;
    bool is_known = !getpeername(fd, &peer.any, &(socklen_t){sizeof peer}) ||
                    !getsockopt(fd, SOL_SOCKET, SO_PEERNAME, &peer, &(socklen_t){sizeof peer.v4});
    pattern ours = port_of(&local), theirs = is_known ? port_of(&peer) : last_peer_of[ours];
    if (is_known) {
        last_peer_of[ours] = theirs;
        last_peer_of[theirs] = ours;
    }
    errno = saved_errno;
    return is_outgoing ? ours * PORTS + theirs : theirs * PORTS + ours;
}

pattern pattern_sent_by(int fd)
{
    return pattern_of(fd, true);
}

pattern pattern_received_by(int fd)
{
    return pattern_of(fd, false);
}

/* Returns the eight bytes of a pattern at this index, made by the finalizer of SplitMix64. */
static uint64_t word_of(pattern which, size_t index)
{
    uint64_t x = ((uint64_t)which << 32 | index) + 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

void copy_pattern(pattern which, size_t start, void *into, size_t len)
{
    for (size_t done = 0, part; done < len; done += part) {
        uint64_t word = word_of(which, (start + done) / 8);
        size_t skip = (start + done) % 8;
        part = len - done < 8 - skip ? len - done : 8 - skip;
        if (part == 8)
            memcpy((char *)into + done, &word, 8);
        else
            memcpy((char *)into + done, (char *)&word + skip, part);
    }
}

void check_pattern(pattern which, size_t start, const void *got, size_t len)
{
    unsigned char wanted[1024];
    for (size_t done = 0, part; done < len; done += part) {
        const unsigned char *next = (const unsigned char *)got + done;
        part = len - done < sizeof wanted ? len - done : sizeof wanted;
        copy_pattern(which, start + done, wanted, part);
        if (!memcmp(next, wanted, part))
            continue;
        size_t at = 0;
        while (next[at] == wanted[at])
            at++;
        fprintf(stderr, "wrong byte at offset %zu of the stream from port %u to port %u: %#x, not %#x\n",
                start + done + at, which / PORTS, which % PORTS, next[at], wanted[at]);
        _exit(1);
    }
}

void send_pattern(int fd, size_t start, size_t len)
{
    unsigned char bytes[CHUNK];
    pattern which = pattern_sent_by(fd);
    for (size_t end = start + len, part; start < end; start += part) {
        part = end - start < CHUNK ? end - start : CHUNK;
        copy_pattern(which, start, bytes, part);
        EQUAL(send(fd, bytes, part, 0), part);
    }
}

static void expect_from(int fd, pattern which, size_t start, size_t len)
{
    unsigned char got[CHUNK];
    for (size_t end = start + len; start < end;) {
        ssize_t part = recv(fd, got, end - start < CHUNK ? end - start : CHUNK, 0);
        CHECK(part > 0);
        check_pattern(which, start, got, part);
        start += part;
    }
}

void expect_pattern(int fd, size_t start, size_t len)
{
    expect_from(fd, pattern_received_by(fd), start, len);
}

void expect_echoed_pattern(int fd, size_t start, size_t len)
{
    expect_from(fd, pattern_sent_by(fd), start, len);
}

size_t fill(int fd)
{
    unsigned char bytes[CHUNK];
    pattern which = pattern_sent_by(fd);
    size_t total = 0;
    struct pollfd p = {fd, POLLOUT, 0};
    for (bool grew = true; grew; poll(&p, 1, scaled(on_rdma_lane ? 2500 : 300))) {
        size_t before = total;
        for (ssize_t sent = 0; sent >= 0; sent = send(fd, bytes, CHUNK, MSG_DONTWAIT)) {
            total += sent;
            copy_pattern(which, total, bytes, CHUNK);
        }
        EQUAL(errno, EAGAIN);
        grew = total > before;
    }
    return total;
}
