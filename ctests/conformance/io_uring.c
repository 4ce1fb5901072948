/* Rings that are driven through syscall(). Where the kernel has no io_uring, the cases have nothing to show. */
#include "harness.h"

#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>

typedef struct {
    int fd;
    struct io_uring_params parameters;
    char *queues;
    struct io_uring_sqe *requests;
} ring;

static ring new_ring(unsigned flags)
{
    ring r = {.parameters = {.flags = flags}};
    r.fd = syscall(SYS_io_uring_setup, 4, &r.parameters);
    if (r.fd < 0) {
        CHECK(errno == ENOSYS || errno == EPERM);
        exit(0);
    }
    r.queues = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, r.fd, IORING_OFF_SQ_RING);
    r.requests = mmap(NULL, 4 * sizeof *r.requests, PROT_READ | PROT_WRITE, MAP_SHARED, r.fd, IORING_OFF_SQES);
    return r;
}

/* Submits one request, and returns its result. */
static int run(ring r, struct io_uring_sqe request)
{
    _Atomic unsigned *tail = (void *)(r.queues + r.parameters.sq_off.tail), *done = (void *)(r.queues + r.parameters.cq_off.head);
    request.user_data = 41;
    r.requests[0] = request;
    ((unsigned *)(r.queues + r.parameters.sq_off.array))[*tail % 4] = 0;
    ++*tail;
    unsigned wake = r.parameters.flags & IORING_SETUP_SQPOLL ? IORING_ENTER_SQ_WAKEUP : 0;
    EQUAL(syscall(SYS_io_uring_enter, r.fd, 1, 1, IORING_ENTER_GETEVENTS | wake, NULL, 0), 1);
    struct io_uring_cqe result = ((struct io_uring_cqe *)(r.queues + r.parameters.cq_off.cqes))[*done % 8];
    ++*done;
    EQUAL(result.user_data, 41);
    return result.res;
}

static int read_through(ring r, int fd, void *into, unsigned len)
{
    return run(r, (struct io_uring_sqe){.opcode = IORING_OP_READ, .fd = fd, .addr = (long)into, .len = len});
}

static void expect_ring_to_read(unsigned flags)
{
    unsigned char got[100];
    ring r = new_ring(flags);
    pair p = half_read_pair();
    EQUAL(read_through(r, p.server, got, sizeof got), sizeof got);
    check_pattern(pattern_sent_by(p.client), READ, got, sizeof got);
    expect_pattern(p.server, READ + sizeof got, SENT - READ - sizeof got);
}

CASE(an_io_uring_can_read, ANCHORED)
{
    expect_ring_to_read(0);
}

CASE(an_io_uring_with_a_polling_thread_can_read, ANCHORED)
{
    expect_ring_to_read(IORING_SETUP_SQPOLL);
}

CASE(an_io_uring_for_files_leaves_lanes_alone, ANCHORED)
{
    pair p = new_pair();
    EQUAL(read_through(new_ring(0), open("/dev/zero", O_RDONLY), (char[9]){0}, 9), 9);
    EQUAL(takes_lane(p.client, p.server), on_lane);
}

CASE(an_io_uring_can_change_an_epoll_set, ANCHORED)
{
    pair p = new_pair();
    ring r = new_ring(0);
    int set = epoll_create1(0);
    struct epoll_event event = {EPOLLIN, {.u64 = 7}}, got;
    struct io_uring_sqe change = {.opcode = IORING_OP_EPOLL_CTL, .fd = set, .off = p.server, .addr = (long)&event, .len = EPOLL_CTL_ADD};
    OK(run(r, change));
    EQUAL(run(r, change), -EEXIST);
    say(p.client, "x");
    CHECK(epoll_wait(set, &got, 1, PATIENCE_MS) == 1 && got.data.u64 == 7);
    hear(p.server, "x");
    EQUAL(takes_lane(p.client, p.server), on_lane);
    change.len = EPOLL_CTL_DEL;
    OK(run(r, change));
    EQUAL(run(r, change), -ENOENT);
}

CASE(a_closed_io_uring_lets_go_of_its_files, ANCHORED)
{
    int ends[2];
    ring r = new_ring(0);
    new_pair();
    OK(pipe(ends));
    r.requests[0] = (struct io_uring_sqe){.opcode = IORING_OP_POLL_ADD, .fd = ends[1], .poll32_events = POLLIN};
    ++*(_Atomic unsigned *)(r.queues + r.parameters.sq_off.tail);
    EQUAL(syscall(SYS_io_uring_enter, r.fd, 1, 0, 0, NULL, 0), 1);
    OK(close(ends[1]) || munmap(r.queues, 4096) || munmap(r.requests, 4096) || close(r.fd));
    while (poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, PATIENCE_MS) < 0)
        EQUAL(errno, EINTR);
    EQUAL(events_now(ends[0]), POLLHUP);
}
