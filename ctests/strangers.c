/* Another user's process at the name where the two ends of a connection meet. */
#include "harness.h"

#include <stddef.h>
#include <sys/un.h>

static socklen_t meeting_name(int fd, struct sockaddr_un *name)
{
    char ends[2][37];
    address both[] = {local_name(fd), peer_name(fd)};
    for (int i = 0; i < 2; i++)
        snprintf(ends[i], sizeof ends[i], "%024x%08x%04x", 0xffff, ntohl(both[i].v4.sin_addr.s_addr), port_of(&both[i]));
    int low = strcmp(ends[0], ends[1]) > 0;
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    return offsetof(struct sockaddr_un, sun_path) + 1 + sprintf(name->sun_path + 1, "rsock/1/%s/%s", ends[low], ends[!low]);
}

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
    socklen_t len = meeting_name(p.client, &name);
    OK(pipe(ready));
    pid_t child = fork();
    if (!child) {
        become_a_stranger(p);
        int door = socket(AF_UNIX, SOCK_SEQPACKET, 0);
        OK(bind(door, (void *)&name, len) || listen(door, 8));
        say(ready[1], "r");
        for (int end = 0; end < 2; end++)
            expect_no_byte(accept(door, NULL, NULL));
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
    socklen_t len = meeting_name(p.client, &name);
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
