/*
 * Seeded random sequences of calls, each made on a connection under test and on one that the kernel alone
 * carries. Results, errno, data and readiness must agree. A sequence that fails is shrunk, and the last run that
 * failed is printed: a race may not show again.
 *
 * SEQUENCES and SEED in the environment say how many to run, and from where.
 */
#include "harness.h"
#include "kernel_tcp.h"

enum kind { SEND, SEND_PARTS, RECEIVE, PEEK, DISCARD, RECEIVE_PARTS, SHUT_WRITE, CLOSE, ABORT, TAKE_ERROR, PEER_NAME,
            LEVEL_WAIT, PORTABLE_KINDS, SHUT_READ = PORTABLE_KINDS, SHUT_BOTH, URGENT, TAKE_URGENT, DUPLICATE, FALL_BACK,
            FORK, LOW_WATER, KINDS };
static const char *const names[] = {"send", "send parts", "receive", "peek", "discard", "receive parts", "shut write",
    "close", "abort", "take error", "peer name", "level wait", "shut read", "shut both", "urgent", "take urgent",
    "duplicate", "fall back", "fork", "low water"};

typedef struct {
    enum kind kind;
    int side, size;
} step;

enum { MOST_STEPS = 40, LARGEST = 2000, MOST_UNREAD = 3000 };

typedef struct {
    int fds[2], sets[2];
    unsigned char got[LARGEST];
} world;

static char trace[MOST_STEPS * 200], failed_trace[sizeof trace];
#define TRACE(...) snprintf(trace + strlen(trace), sizeof trace - strlen(trace), __VA_ARGS__)

static long attempt(world *w, step s, const unsigned char *data)
{
    int *fd = &w->fds[s.side], flags = MSG_DONTWAIT | MSG_NOSIGNAL, copy;
    bool is_out = s.kind == SEND_PARTS;
    struct iovec parts[] = {{is_out ? (void *)data : w->got, s.size / 3}, {NULL, 0},
                            {(is_out ? (unsigned char *)data : w->got) + s.size / 3, s.size - s.size / 3}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 3};
    struct epoll_event event = {0};
    pid_t child;
    switch (s.kind) {
    case SEND: return send(*fd, data, s.size, flags);
    case SEND_PARTS: return sendmsg(*fd, &message, flags);
    case RECEIVE: return recv(*fd, w->got, s.size, flags | (s.size % 2 ? MSG_WAITALL : 0));
    case PEEK: return recv(*fd, w->got, s.size, flags | MSG_PEEK);
    case DISCARD: return recv(*fd, w->got, s.size, flags | MSG_TRUNC);
    case RECEIVE_PARTS: return recvmsg(*fd, &message, flags);
    case SHUT_WRITE: return shutdown(*fd, SHUT_WR);
    case SHUT_READ: return shutdown(*fd, SHUT_RD);
    case SHUT_BOTH: return shutdown(*fd, SHUT_RDWR);
    case ABORT: OK(setsockopt(*fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger))); /* fall through */
    case CLOSE: return copy = *fd, *fd = -1, close(copy);
    case TAKE_ERROR: return get_int(*fd, SOL_SOCKET, SO_ERROR);
    case PEER_NAME: return getpeername(*fd, &(address){0}.any, &(socklen_t){sizeof(address)});
    case LEVEL_WAIT: return (copy = epoll_wait(w->sets[s.side], &event, 1, 0)) == 1 ? (long)event.events : copy;
    case URGENT: return send(*fd, data, 1, flags | MSG_OOB);
    case TAKE_URGENT: return recv(*fd, w->got, 1, flags | MSG_OOB);
    case DUPLICATE: return close(dup(*fd));
    case FALL_BACK: return fclose(fdopen(dup(*fd), "r"));
    case LOW_WATER: return set_int(*fd, SOL_SOCKET, SO_RCVLOWAT, 1 + s.size % 4), 0;
    default:
        if (!(child = fork()))
            _exit(s.size % 2 && events_now(*fd) < 0);
        return expect_exit(child, 0), 0;
    }
}

static int unread(int fd)
{
    int count = 0;
#ifdef USE_RSOCKETS
    /* A peek would take the error of a reset that has come, or that comes just now. */
    bool may_peek = (events_now(fd) & (POLLIN | POLLERR)) == POLLIN;
    count = may_peek ? recv(fd, (char[MOST_UNREAD + LARGEST]){0}, MOST_UNREAD + LARGEST, MSG_PEEK | MSG_DONTWAIT) : -1;
#else
    OK(ioctl(fd, FIONREAD, &count));
#endif
    return count;
}

static long state(const world *w, int side)
{
    return w->fds[side] < 0 ? 0 : (long)unread(w->fds[side]) * 0x10000 + events_now(w->fds[side]);
}

/* The kernel's loopback has finished within the call. Anything else is given time to get there too. */
static bool settles(const world *subject, const world *oracle)
{
    for (double end = now_ms() + scaled(on_rdma || on_rdma_lane ? 10000 : 4000);; usleep(200)) {
        int side = state(subject, 0) != state(oracle, 0) ? 0 : state(subject, 1) != state(oracle, 1) ? 1 : -1;
        if (side < 0)
            return true;
        if (now_ms() > end) {
            TRACE("side %d has count and events %#lx, not %#lx\n", side, state(subject, side), state(oracle, side));
            return false;
        }
    }
}

static world world_of(pair p)
{
    world w = {{p.client, p.server}, {epoll_create1(0), epoll_create1(0)}, {0}};
    for (int side = 0; side < 2; side++) {
        set_int(w.fds[side], IPPROTO_TCP, TCP_NODELAY, 1);
        OK(epoll_ctl(w.sets[side], EPOLL_CTL_ADD, w.fds[side], &(struct epoll_event){ALL_EVENTS, {0}}));
    }
    return w;
}

static pair kernel_pair(void)
{
    address a = parse_address("127.0.0.1");
    int listener = unseen_socket(AF_INET, SOCK_STREAM), client = unseen_socket(AF_INET, SOCK_STREAM);
    OK(bind(listener, &a.any, size_of(&a)) || listen(listener, 1) || connect_to(client, local_name(listener)));
    pair p = {client, unseen_call(SYS_accept, listener, 0, 0, 0, 0)};
    OK(close(listener));
    return p;
}

static bool agrees(const step *steps, int count)
{
    static unsigned char data[2][LARGEST + MOST_STEPS];
    world subject = world_of(new_pair()), oracle = world_of(kernel_pair());
    bool is_same = true;
    trace[0] = 0;
    for (int side = 0; side < 2; side++)
        copy_pattern(pattern_sent_by(subject.fds[side]), 0, data[side], sizeof *data);
    for (int i = 0; i < count && is_same; i++) {
        step s = steps[i];
        int other = oracle.fds[!s.side], waiting = 0;
        /* How much a socket holds is its own affair. */
        if (oracle.fds[s.side] < 0 || (s.kind <= SEND_PARTS && other >= 0 && !ioctl(other, FIONREAD, &waiting) && waiting > MOST_UNREAD))
            continue;
        long wanted = attempt(&oracle, s, data[s.side] + i), wanted_errno = wanted < 0 ? errno : 0;
        long got = attempt(&subject, s, data[s.side] + i), got_errno = got < 0 ? errno : 0;
        bool is_same_data = !memcmp(subject.got, oracle.got, LARGEST);
        TRACE("side %d: %s %d gives %ld, errno %ld; the kernel %ld, errno %ld%s\n", s.side, names[s.kind], s.size, got,
              got_errno, wanted, wanted_errno, is_same_data ? "" : "; the data differ");
        is_same = got == wanted && got_errno == wanted_errno && is_same_data && settles(&subject, &oracle);
        /* A close shows nothing until the other end next acts, so its messages need time of their own. */
        if ((on_rdma || on_rdma_lane) && s.kind >= SHUT_WRITE && s.kind != TAKE_ERROR && s.kind != PEER_NAME && s.kind != LEVEL_WAIT)
            sleep_ms(scaled(60));
    }
    for (int side = 0; side < 2; side++)
        for (int i = 0; i < 4; i++)
            close((int[]){subject.fds[side], subject.sets[side], oracle.fds[side], oracle.sets[side]}[i]);
    if (!is_same)
        strcpy(failed_trace, trace);
    return is_same;
}

static void shrink(step *steps, int count)
{
    for (int i = count - 1; i >= 0; i--) {
        step fewer[MOST_STEPS];
        memcpy(fewer, steps, i * sizeof *steps);
        memcpy(fewer + i, steps + i + 1, (count - i - 1) * sizeof *steps);
        alarm(scaled(90));
        if (!agrees(fewer, count - 1))
            memcpy(steps, fewer, --count * sizeof *steps);
    }
}

CASE(random_sequences_match_the_kernel, HAS_ORACLE)
{
    int first = atoi(getenv("SEED") ?: "0"), count = atoi(getenv("SEQUENCES") ?: on_rdma || on_rdma_lane ? "25" : "1000");
    for (int seed = first; seed < first + count; seed++) {
        step steps[MOST_STEPS];
        srandom(seed + 1);
        alarm(scaled(90));
        int length = 1 + random() % MOST_STEPS;
        for (int i = 0; i < length; i++) {
            /* Most steps move data, or few connections would live to see the rest. */
            enum kind kind = random() % (random() % 4 ? SHUT_WRITE : on_rdma ? PORTABLE_KINDS : KINDS);
            steps[i] = (step){kind, random() % 2, random() % (random() % 2 ? 4 : LARGEST)};
        }
        if (!agrees(steps, length)) {
            shrink(steps, length);
            fprintf(stderr, "seed %d:\n%s", seed, failed_trace);
            exit(1);
        }
    }
}
