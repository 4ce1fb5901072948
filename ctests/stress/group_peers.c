/* The other process of a link group: one that is killed, one that scribbles, and one that claims what is not its own. */
#include "harness.h"
#include "kernel_tcp.h"

#include <stdatomic.h>
#include <sys/mman.h>

/* These are offsets in a group's memory; see docs/lanes.md. */
enum { BITMAP_SIDE = 12288, BITS = 4096, DIRECTORY = 2 * BITMAP_SIDE, DIRECTORY_SIDE = 2048, HEADER = 512, OFFER = 64 };
enum { SLOTS = 16384, OFFERED = 1, CLAIMED = 2 };

/* Maps this process's only group once more, since its rsock may unmap it. */
static _Atomic uint64_t *map_group(size_t *len)
{
    char line[300];
    unsigned long start = 0, end = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "memfd:rsock "))
            EQUAL(sscanf(line, "%lx-%lx", &start, &end), 2);
    void *memory = mremap((void *)start, 0, *len = end - start, MREMAP_MAYMOVE);
    CHECK(memory != MAP_FAILED && !fclose(maps));
    return memory;
}

static void await_lane(int fd)
{
    for (double end = now_ms() + PATIENCE_MS; !echoes_on_lane(fd); sleep_ms(1))
        CHECK(now_ms() < end);
}

/* Echoes on every connection until the process is killed. */
static void serve_all(int listener, void (*on_cue)(void))
{
    int set = epoll_create1(0);
    OK(epoll_ctl(set, EPOLL_CTL_ADD, listener, &(struct epoll_event){EPOLLIN, {.fd = listener}}));
    for (struct epoll_event event; epoll_wait(set, &event, 1, -1) == 1;) {
        static char bytes[1 << 17];
        int fd = event.data.fd;
        if (fd == listener) {
            fd = accept(listener, NULL, NULL);
            OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}));
            continue;
        }
        ssize_t len = read(fd, bytes, sizeof bytes);
        if (len == 3 && !memcmp(bytes, "cue", 3))
            on_cue();
        if (len <= 0 || send(fd, bytes, len, MSG_NOSIGNAL) != len)
            OK(close(fd));
    }
}

static pid_t start_server(int listener, void (*on_cue)(void))
{
    pid_t child = fork();
    if (!child)
        serve_all(listener, on_cue);
    return child;
}

static unsigned scribble_seed;
static int scribbled[2];

static void scribble(void)
{
    size_t len;
    _Atomic uint64_t *words = map_group(&len);
    srandom(scribble_seed);
    /* Some seeds spare the first words, so that the marks still lead the victim to the rest. */
    for (size_t at = scribble_seed % 3 ? 0 : DIRECTORY / 8; at < len / 8 && at < 1 << 17; at++)
        if (scribble_seed % 5 || random() % 8 == 0)
            words[at] = scribble_seed % 2 ? random() << 32 ^ random() : (random() % 4) << 32 | random() % 4;
    say(scribbled[1], "s");
    pause();
}

CASE(a_scribbler_spoils_only_its_own_connections, LANE_ONLY | SHM_ONLY)
{
    enum { LANES = 4 };
    pid_t other;
    int bystander = pair_with_child(echo, &other);
    OK(pipe(scribbled));
    for (scribble_seed = 0; scribble_seed < 30; scribble_seed++) {
        static char bytes[70000];
        int listener = new_listener(), fds[LANES + 1];
        pid_t child = start_server(listener, scribble);
        for (int i = 0; i < LANES; i++)
            await_lane(fds[i] = dial(listener));
        /* One lane has a chain of unread blocks. */
        EQUAL(write(fds[1], bytes, sizeof bytes), sizeof bytes);
        await(fds[1], POLLIN);
        say(fds[0], "cue");
        EQUAL(read(scribbled[0], bytes, 1), 1);
        fds[LANES] = dial(listener);
        for (int i = 0; i <= LANES; i++) {
            events_now(fds[i]);
            send(fds[i], bytes, i * 5000 + 1, MSG_NOSIGNAL | MSG_DONTWAIT);
            recv(fds[i], bytes, sizeof bytes, MSG_DONTWAIT);
        }
        CHECK(echoes_on_lane(bystander));
        OK(kill(child, SIGKILL) || close(listener));
        expect_exit(child, SIGKILL);
        for (int i = 0; i <= LANES; i++) {
            ssize_t len;
            set_timeout(fds[i], SO_RCVTIMEO, PATIENCE_MS);
            while ((len = read(fds[i], bytes, sizeof bytes)) > 0)
                continue;
            CHECK(len == 0 || errno == ECONNRESET);
            OK(close(fds[i]));
        }
    }
}

/* Writes an offer for the connection of `fd` into a slot that rsock has not used, and returns the offer's state word. */
static _Atomic uint64_t *forge_offer(_Atomic uint64_t *memory, int slot, int fd)
{
    int side = memory[(DIRECTORY + 64) / 8] == 0;
    _Atomic uint64_t *offer = &memory[(memory[(DIRECTORY + side * DIRECTORY_SIDE + 64) / 8] + slot * HEADER + OFFER) / 8];
    address ends[] = {peer_name(fd), local_name(fd)};
    unsigned char both[2][18] = {{[10] = 0xff, 0xff}, {[10] = 0xff, 0xff}};
    uint64_t cookie;
    for (int i = 0; i < 2; i++)
        memcpy(both[i] + 12, &ends[i].v4.sin_addr, 4), memcpy(both[i] + 16, &ends[i].v4.sin_port, 2);
    OK(getsockopt(fd, SOL_SOCKET, SO_COOKIE, &cookie, &(socklen_t){sizeof cookie}));
    offer[1] = cookie;
    memcpy((void *)&offer[3], both, sizeof both);
    offer[0] = 1 << 8 | OFFERED;
    int mark = (side * SLOTS + slot) * 2 + 1;
    memory[(!side * BITMAP_SIDE + BITS) / 8 + mark / 64] |= 1UL << mark % 64;
    memory[!side * BITMAP_SIDE / 8] |= 1UL << mark / 1024;
    return offer;
}

/* Offers a slot for a connection that rsock does not know of, and says whether the server takes it. */
static bool is_offer_claimed(int listener, int fd, int slot)
{
    size_t len;
    OK(connect_to(fd, local_name(listener)));
    _Atomic uint64_t *state = forge_offer(map_group(&len), slot, fd);
    for (int i = 0; i < 20; i++, sleep_ms(2))
        say(fd, "ping"), hear(fd, "ping");
    return *state & CLAIMED;
}

CASE(an_offer_for_another_users_connection_is_not_taken, LANE_ONLY | SHM_AS_ROOT)
{
    int listener = listener_at(host_v4, 4), of_root = unseen_socket(AF_INET, SOCK_STREAM);
    start_server(listener, NULL);
    OK(setuid(12345));
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    OK(connect_to(fd, local_name(listener)));
    await_lane(fd);
    CHECK(is_offer_claimed(listener, unseen_socket(AF_INET, SOCK_STREAM), 50));
    CHECK(!is_offer_claimed(listener, of_root, 51));
}

CASE(a_process_that_has_changed_user_cannot_use_its_old_group_for_more, LANE_ONLY | SHM_AS_ROOT)
{
    int listener = listener_at(host_v4, 4), of_root = unseen_socket(AF_INET, SOCK_STREAM), fds[2];
    start_server(listener, NULL);
    for (int i = 0; i < 2; i++) {
        OK(connect_to(fds[i] = socket(AF_INET, SOCK_STREAM, 0), local_name(listener)));
        await_lane(fds[i]);
        if (i == 0) {
            CHECK(is_offer_claimed(listener, unseen_socket(AF_INET, SOCK_STREAM), 50));
            OK(setuid(12345));
            CHECK(!is_offer_claimed(listener, of_root, 51));
        }
    }
    await_lane(fds[0]);
}

/*
 * Connections to two servers come and go at random, with bytes unread or not, and now and then a server is killed. Each
 * connection's bytes are its own, so those from a reused slot, block or port would show. GROUP_ROUNDS sets the length.
 */
CASE(groups_survive_churn, ANCHORED | SHM_ONLY)
{
    enum { OPEN = 12, MOST = 100000 };
    static unsigned char bytes[MOST];
    struct {
        int fd, server;
        unsigned seed;
        long sent, got;
    } all[OPEN] = {0};
    int listeners[] = {new_listener(), new_listener()};
    pid_t servers[] = {start_server(listeners[0], NULL), start_server(listeners[1], NULL)};
    long rounds = getenv("GROUP_ROUNDS") ? atol(getenv("GROUP_ROUNDS")) : 1500, total = 0, on_tcp = 0;
    srandom(rounds);
    for (long round = 0; round < rounds * 10; round++) {
        typeof(*all) *c = &all[random() % OPEN];
        int choice = random() % 1000;
        if (!c->fd) {
            *c = (typeof(*c)){.server = random() % 2, .seed = round};
            c->fd = dial(listeners[c->server]);
        } else if (choice < 500 && c->sent - c->got < MOST / 2) {
            long len = 4 + random() % (choice < 100 ? MOST / 2 : 300);
            for (long i = 0; i < len; i++)
                bytes[i] = 128 | ((c->sent + i) * 2654435761u + c->seed * 40503u) >> 13;
            EQUAL(write(c->fd, bytes, len), len);
            c->sent += len;
        } else if (choice < 970 && c->got < c->sent) {
            long len = recv(c->fd, bytes, choice % 4 ? c->sent - c->got : 1, MSG_WAITALL);
            CHECK(len > 0);
            for (long i = 0; i < len; i++, c->got++)
                EQUAL(bytes[i], (unsigned char)(128 | (c->got * 2654435761u + c->seed * 40503u) >> 13));
        } else if (choice >= 970) {
            int victim = choice == 999 && random() % 2 ? c->server : -1;
            if (victim >= 0) {
                OK(kill(servers[victim], SIGKILL) || close(listeners[victim]));
                expect_exit(servers[victim], SIGKILL);
            }
            for (typeof(c) other = all; other < all + OPEN; other++) {
                if (other->fd && (other == c || other->server == victim)) {
                    total += other->got, on_tcp += tcp_received(other->fd);
                    OK(close(other->fd));
                    other->fd = 0;
                }
            }
            if (victim >= 0) {
                listeners[victim] = new_listener();
                if (!(servers[victim] = fork())) {
                    for (int i = 0; i < OPEN; i++)
                        OK(all[i].fd && close(all[i].fd));
                    serve_all(listeners[victim], NULL);
                }
            }
        }
    }
    CHECK(!on_lane || on_tcp < total / 2);
}
