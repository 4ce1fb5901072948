/* Bytes that a write has accepted reach their reader, and nobody else, whatever becomes of either process. */
#include "harness.h"
#include "../unseen_call.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

enum { LAST_WORDS = 5000 };

static void write_and_wait(int fd)
{
    send_pattern(fd, 0, LAST_WORDS);
    pause();
}

/* The bytes that wait in the kernel's socket, whatever a lane holds. */
static int unseen_unread(int fd)
{
    int unread = -1;
    unseen_call(SYS_ioctl, fd, FIONREAD, (long)&unread, 0, 0);
    return unread;
}

/* A socket whose peer was killed after it had written LAST_WORDS bytes, and the pattern of those. */
static int widowed_socket(pattern *expected)
{
    pid_t child;
    int fd = pair_with_child(write_and_wait, &child), unread = 0;
    *expected = pattern_received_by(fd);
    for (double end = now_ms() + PATIENCE_MS; unread < LAST_WORDS; sleep_ms(1)) {
        CHECK(now_ms() < end);
        OK(ioctl(fd, FIONREAD, &unread));
    }
    /* Once the writer is dead, the bytes may move into the kernel's socket at any time. */
    CHECK(!on_lane || unseen_unread(fd) == 0);
    OK(kill(child, SIGKILL));
    expect_exit(child, SIGKILL);
    await(fd, POLLRDHUP);
    return fd;
}

static void expect_last_words(int fd, pattern expected)
{
    char got[2 * LAST_WORDS];
    EQUAL(recv(fd, got, sizeof got, MSG_WAITALL), LAST_WORDS);
    check_pattern(expected, 0, got, LAST_WORDS);
    EQUAL(read(fd, got, 1), 0);
}

CASE(a_killed_writers_bytes_outlast_shutdown, ANCHORED)
{
    pattern expected;
    int fd = widowed_socket(&expected);
    shutdown(fd, SHUT_RD);
    expect_last_words(fd, expected);
}

CASE(a_killed_writers_bytes_reach_stdio, ANCHORED)
{
    pattern expected;
    char got[2 * LAST_WORDS];
    int fd = widowed_socket(&expected);
    FILE *stream = fdopen(fd, "r");
    EQUAL(fread(got, 1, sizeof got, stream), LAST_WORDS);
    check_pattern(expected, 0, got, LAST_WORDS);
    EQUAL(ferror(stream), 0);
}

CASE(a_killed_writers_bytes_reach_a_forked_child, ANCHORED)
{
    pattern expected;
    int fd = widowed_socket(&expected);
    pid_t child = fork();
    if (!child)
        expect_last_words(fd, expected), exit(0);
    expect_exit(child, 0);
}

CASE(a_killed_writers_bytes_reach_another_program, ANCHORED | SHM_ONLY)
{
    pattern expected;
    int fd = widowed_socket(&expected);
    address local = local_name(fd), peer = peer_name(fd);
    OK(dup2(fd, 0));
    OK(system("test $(wc -c) = 5000"));
    CHECK(same_address(local_name(fd), local) && same_address(peer_name(fd), peer));
    /* As after any FIN, the first write is accepted and brings a reset. */
    say(fd, "anybody?");
    await(fd, POLLERR);
    FAILS(send(fd, "?", 1, MSG_NOSIGNAL), EPIPE);
}

CASE(stdio_gets_the_bytes_and_then_the_reset, ANCHORED | SHM_ONLY)
{
    pid_t child;
    char got[2 * LAST_WORDS];
    int fd = pair_with_child(write_and_wait, &child);
    pattern expected = pattern_received_by(fd);
    EQUAL(recv(fd, got, LAST_WORDS, MSG_PEEK | MSG_WAITALL), LAST_WORDS);
    say(fd, "never read");
    OK(kill(child, SIGKILL));
    expect_exit(child, SIGKILL);
    await(fd, POLLERR);
    FILE *stream = fdopen(fd, "r");
    EQUAL(fread(got, 1, sizeof got, stream), LAST_WORDS);
    CHECK(ferror(stream) && errno == ECONNRESET);
    check_pattern(expected, 0, got, LAST_WORDS);
}

static void reset_on_request(int fd)
{
    hear(fd, "reset");
    send_pattern(fd, 0, 10);
    OK(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
    OK(close(fd));
}

/* A call that has moved bytes leaves the reset to the next one, which here passes no hook. */
CASE(stdio_gets_a_reset_that_a_short_read_left, ANCHORED)
{
    pid_t child;
    char got[100];
    int fd = pair_with_child(reset_on_request, &child);
    say(fd, "reset");
    EQUAL(recv(fd, got, sizeof got, MSG_WAITALL), 10);
    FILE *stream = fdopen(fd, "r");
    CHECK(fgetc(stream) == EOF && ferror(stream) && errno == ECONNRESET);
}

static void *fall_back(void *fd)
{
    return fdopen(FD(fd), "w");
}

CASE(bytes_stay_readable_on_their_way_back_to_tcp, ANCHORED)
{
    for (int round = 0; round < (on_rdma_lane ? 4 : 40); round++) {
        pair p = half_read_pair();
        void *stream;
        await(p.server, POLLIN);
        pthread_t falling_back = spawn(fall_back, round % 2 ? p.client : p.server);
        while (pthread_tryjoin_np(falling_back, &stream)) {
            CHECK(events_now(p.server) & POLLIN);
            EQUAL(recv(p.server, &(char){0}, 1, MSG_PEEK | MSG_DONTWAIT), 1);
        }
        expect_pattern(p.server, READ, SENT - READ);
    }
}

static void expect_only_last_words(int fd)
{
    await(fd, POLLRDHUP);
    expect_pattern(fd, 0, LAST_WORDS);
    OK(read(fd, &(char){0}, 1));
}

CASE(a_number_that_was_closed_unseen_is_not_the_socket, ANCHORED | SHM_ONLY)
{
    pid_t child;
    int fd = pair_with_child(expect_only_last_words, &child), file = memfd_create("record", 0), copy;
    struct stat about;
    send_pattern(fd, 0, LAST_WORDS);
    OK(unseen_call(SYS_close, fd, 0, 0, 0, 0));
    EQUAL(copy = fcntl(file, F_DUPFD, fd), fd);
    say(copy, "record");
    expect_exit(child, 0);
    CHECK(!fstat(file, &about) && about.st_size == 6);
}

/* Only a system call can tell here, so the library must make one before it resends, shuts down or waits. */
CASE(a_number_that_was_replaced_unseen_gets_no_lane_bytes, ANCHORED | SHM_ONLY)
{
    for (int closes = 0; closes < 2; closes++) {
        pid_t child;
        int fd = pair_with_child(expect_only_last_words, &child), other[2];
        OK(socketpair(AF_UNIX, SOCK_STREAM, 0, other));
        send_pattern(fd, 0, LAST_WORDS);
        EQUAL(unseen_call(SYS_dup3, other[0], fd, 0, 0, 0), fd);
        if (closes) {
            OK(close(fd));
        } else {
            say(other[1], "other");
            hear(fd, "other");
        }
        expect_exit(child, 0);
        FAILS(recv(other[1], &(char){0}, 1, MSG_DONTWAIT), EAGAIN);
    }
}

static volatile bool is_over;

static void *log_to_closed_stderr(void *unused)
{
    long accepted = 0;
    while (!is_over)
        accepted += write(2, "a line for the log\n", 19) != -1 || errno != EBADF;
    return (char *)unused + accepted;
}

CASE(a_closed_standard_error_stays_closed, ANCHORED | SHM_ONLY)
{
    enum { COUNT = 20 };
    pair pairs[COUNT];
    int listener = new_listener(), saved = dup(2);
    for (int i = 0; i < COUNT; i++)
        pairs[i].client = dial(listener), pairs[i].server = accept(listener, NULL, NULL);
    OK(close(2));
    pthread_t logger = spawn(log_to_closed_stderr, 0);
    for (int i = 0; i < COUNT; i++)
        reach_lane(pairs[i]);
    is_over = true;
    void *accepted = join(logger);
    EQUAL(dup(saved), 2);
    OK(accepted);
}
