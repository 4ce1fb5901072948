/* Strangers and bad peers at the name where the two ends of a connection find each other on one host. */
#include "harness.h"
#include "kernel_tcp.h"

#include <sys/mman.h>

static void become_a_stranger(pair p)
{
    OK(close(p.client) || close(p.server) || setuid(12345));
}

static void expect_no_byte(int fd)
{
    ssize_t len = read(fd, &(char){0}, 1);
    CHECK(len == 0 || (len < 0 && errno == ECONNRESET));
}

static pair cold_pair(void)
{
    int listener = listener_at(host_v4, 1), client = socket(AF_INET, SOCK_STREAM, 0);
    OK(connect_to(client, local_name(listener)));
    return (pair){client, accept(listener, NULL, NULL)};
}

CASE(a_squatter_gets_no_byte, LANE_ONLY | SHM_AS_ROOT)
{
    struct sockaddr_un name;
    int ready[2];
    pair p = cold_pair();
    socklen_t len = rendezvous_name(p.client, &name);
    OK(pipe(ready));
    pid_t child = fork();
    if (!child) {
        become_a_stranger(p);
        int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
        OK(bind(listener, (void *)&name, len) || listen(listener, 8));
        say(ready[1], "r");
        for (int end = 0; end < 2; end++)
            expect_no_byte(accept(listener, NULL, NULL));
        exit(0);
    }
    EQUAL(read(ready[0], &(char){0}, 1), 1);
    for (int i = 0; i < 100; i++)
        CHECK(!takes_lane(p.client, p.server) && !takes_lane(p.server, p.client));
    expect_exit(child, 0);
}

CASE(a_stranger_that_dials_gets_no_byte_and_spoils_nothing, LANE_ONLY | SHM_AS_ROOT)
{
    struct sockaddr_un name;
    pair p = cold_pair();
    socklen_t len = rendezvous_name(p.client, &name);
    pid_t child = fork();
    if (!child) {
        become_a_stranger(p);
        int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
        while (connect(fd, (void *)&name, len))
            sleep_ms(1);
        expect_no_byte(fd);
        exit(0);
    }
    /* One end alone becomes busy, and takes the name. */
    for (int i = 0; i < 100; i++)
        say(p.client, "x");
    expect_exit(child, 0);
    for (int i = 0; i < 100; i++)
        hear(p.server, "x");
    reach_lane(p);
}

CASE(two_users_share_a_lane, LANE_ONLY | SHM_AS_ROOT)
{
    int listener = new_listener();
    if (!fork()) {
        OK(setuid(65534));
        echo(accept(listener, NULL, NULL));
        exit(0);
    }
    OK(setuid(12345));
    int fd = dial(listener);
    for (double end = now_ms() + PATIENCE_MS; !echoes_on_lane(fd); sleep_ms(1))
        CHECK(now_ms() < end);
}

/* The rest play a peer that does hold the other end, does not run rsock on it, and breaks the rules of the rendezvous. */
static pair pair_with_a_bare_client(void)
{
    int listener = listener_at(host_v4, 1), client = unseen_socket(AF_INET, SOCK_STREAM);
    OK(connect_to(client, local_name(listener)));
    return (pair){client, accept(listener, NULL, NULL)};
}

static void send_reply(int port, pair p, int version, int memory_len, int seals, int count)
{
    unsigned char reply[32] = {'r', 'k', 'M', version, [14] = 0xff, 0xff, [23] = 1, [31] = 1};
    address client = local_name(p.client);
    int fd = memfd_create("bad", MFD_ALLOW_SEALING);
    memcpy(reply + 16, &client.v4.sin_addr, 4);
    memcpy(reply + 20, &client.v4.sin_port, 2);
    OK(ftruncate(fd, memory_len) || fcntl(fd, F_ADD_SEALS, seals));
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof fd)];
    } control = {{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    struct msghdr message = {NULL, 0, &(struct iovec){reply, sizeof reply}, 1, &control, count ? control.header.cmsg_len : 0, 0};
    EQUAL(sendmsg(port, &message, 0), sizeof reply);
    sleep_ms(50);
    /* Had it been mapped, the next touch would now raise SIGBUS. */
    CHECK(ftruncate(fd, 0) == 0 || seals & F_SEAL_SHRINK);
    OK(close(fd));
}

static bool has_mapped_bad_memory(void)
{
    char line[300];
    bool is_found = false;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        is_found |= !!strstr(line, "memfd:bad");
    return fclose(maps), is_found;
}

CASE(a_bad_host_leaves_the_connection_on_tcp, LANE_ONLY | SHM_AS_ROOT)
{
    enum { LEN = 768 << 10, SHRINK = F_SEAL_SHRINK, GOOD = 6 };
    /* The last is a good reply from a host that then offers no slot; before it, one that never replies. */
    const int replies[][4] = {{1, LEN, SHRINK, 1}, {2, LEN, 0, 1}, {2, LEN - 4096, SHRINK, 1}, {2, LEN, SHRINK | F_SEAL_WRITE, 1},
                              {2, LEN, SHRINK, 0}, {0}, {2, LEN, SHRINK, 1}};
    for (int i = 0; i <= GOOD; i++) {
        struct sockaddr_un name;
        pair p = pair_with_a_bare_client();
        int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
        socklen_t len = rendezvous_name(p.client, &name);
        OK(bind(listener, (void *)&name, len) || listen(listener, 1));
        events_now(p.server);
        int port = accept(listener, NULL, NULL);
        EQUAL(read(port, (char[64]){0}, 64), 32);
        if (replies[i][0])
            send_reply(port, p, replies[i][0], replies[i][1], replies[i][2], replies[i][3]);
        for (double end = now_ms() + PATIENCE_MS; i == GOOD && !has_mapped_bad_memory(); sleep_ms(1))
            CHECK(now_ms() < end);
        EQUAL(has_mapped_bad_memory(), i == GOOD);
        for (int trip = 0; trip < 20; trip++)
            CHECK(!takes_lane(p.client, p.server) && !takes_lane(p.server, p.client));
        OK(close(p.server) || close(port) || close(listener));
        EQUAL(read(p.client, &(char){0}, 1), 0);
    }
    new_pair();
}
