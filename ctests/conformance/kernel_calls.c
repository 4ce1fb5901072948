/* What only the kernel or the C library can do to a socket, done to one with unread bytes. */
#include "harness.h"
#include "../unseen_call.h"

#include <aio.h>
#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>

static void expect_the_rest(pair p, size_t start)
{
    send_pattern(p.client, SENT, 3000);
    expect_pattern(p.server, start, SENT + 3000 - start);
    say(p.server, "back");
    hear(p.client, "back");
}

CASE(stdio_reads_and_writes, ANCHORED)
{
    unsigned char got[SENT - READ];
    pair p = half_read_pair();
    say(p.server, "lane, ");
    FILE *stream = fdopen(p.server, "r+");
    EQUAL(fread(got, 1, sizeof got, stream), sizeof got);
    check_pattern(pattern_sent_by(p.client), READ, got, sizeof got);
    CHECK(fputs("stdio", stream) >= 0 && !fclose(stream));
    hear(p.client, "lane, stdio");
    EQUAL(read(p.client, got, 1), 0);
}

/* The server is still looking for a peer that has left for TCP. */
CASE(a_read_of_nothing_sees_an_urgent_byte, ANCHORED)
{
    char got;
    int listener = new_listener(), client = dial(listener), server = accept(listener, NULL, NULL);
    FAILS(recv(server, &got, 0, MSG_DONTWAIT), EAGAIN);
    EQUAL(send(client, "!", 1, MSG_OOB), 1);
    await(server, POLLPRI);
    EQUAL(recv(server, &got, 0, MSG_DONTWAIT), 0);
}

/* The sender is stopped meanwhile, so that the reset is there before it can resend. */
CASE(stdio_finds_a_reset, ANCHORED)
{
    int listener = new_listener();
    pid_t child = fork();
    if (!child) {
        int client = dial(listener);
        for (double end = now_ms() + PATIENCE_MS; !echoes_on_lane(client) && on_lane; sleep_ms(1))
            CHECK(now_ms() < end);
        say(client, "done, unread");
        raise(SIGSTOP);
        await(client, POLLHUP);
        FILE *stream = fdopen(client, "r");
        FAILS(fgetc(stream), ECONNRESET);
        exit(!ferror(stream));
    }
    int server = accept(listener, NULL, NULL);
    for (char word[5]; recv(server, word, 5, MSG_WAITALL) == 5 && !memcmp(word, "echo?", 5);)
        say(server, "echo?");
    EQUAL(waitpid(child, NULL, WUNTRACED), child);
    OK(close(server));
    sleep_ms(1500);
    OK(kill(child, SIGCONT));
    expect_exit(child, 0);
}

CASE(dprintf_keeps_its_place_and_its_arguments, ANCHORED)
{
    pair p = half_read_pair();
    say(p.server, "a ");
    CHECK(dprintf(p.server, "%d %.1f %s %d %d %d %d %.1f", 1, 2.5, "b", 3, 4, 5, 6, 7.5) > 0);
    hear(p.client, "a 1 2.5 b 3 4 5 6 7.5");
    expect_the_rest(p, READ);
}

CASE(standard_input_and_output, ANCHORED)
{
    pair p = half_read_pair();
    say(p.server, "before ");
    CHECK(dup2(p.server, 0) == 0 && dup2(p.server, 1) == 1);
    pattern sent = pattern_sent_by(p.client);
    for (int i = READ; i < SENT; i++)
        check_pattern(sent, i, &(char){getchar()}, 1);
    puts("after");
    OK(fflush(stdout));
    hear(p.client, "before after\n");
}

CASE(splice_both_ways, ANCHORED)
{
    unsigned char got[100];
    int ends[2];
    pair p = half_read_pair();
    OK(pipe(ends));
    EQUAL(splice(p.server, NULL, ends[1], NULL, sizeof got, 0), sizeof got);
    EQUAL(read(ends[0], got, sizeof got), sizeof got);
    check_pattern(pattern_sent_by(p.client), READ, got, sizeof got);
    expect_the_rest(p, READ + sizeof got);

    p = half_read_pair();
    say(ends[1], "piped");
    EQUAL(splice(ends[0], NULL, p.client, NULL, 5, 0), 5);
    expect_pattern(p.server, READ, SENT - READ);
    hear(p.server, "piped");
}

CASE(urgent_data_has_its_mark, ANCHORED)
{
    char urgent;
    pair p = half_read_pair();
    EQUAL(send(p.client, "!", 1, MSG_OOB), 1);
    say(p.client, "after");
    CHECK(await(p.server, POLLPRI) & POLLPRI);
    CHECK(recv(p.server, &urgent, 1, MSG_OOB) == 1 && urgent == '!');
    EQUAL(sockatmark(p.server), 0);
    expect_pattern(p.server, READ, SENT - READ);
    EQUAL(sockatmark(p.server), 1);
    hear(p.server, "after");
}

/* Reads up to `len` bytes, and returns the count of unread ones that TCP_INQ gives. */
static int read_with_count(int fd, size_t len, size_t expected)
{
    union {
        struct cmsghdr header;
        char space[2 * CMSG_SPACE(sizeof(int))];
    } control;
    int left;
    struct msghdr message = {NULL, 0, &(struct iovec){(char[8]){0}, len}, 1, &control, sizeof control, 0};
    EQUAL(recvmsg(fd, &message, 0), expected);
    EQUAL(message.msg_controllen, CMSG_SPACE(sizeof left));
    CHECK(control.header.cmsg_len == CMSG_LEN(sizeof left) && control.header.cmsg_type == TCP_CM_INQ && !message.msg_flags);
    return *(int *)memcpy(&left, CMSG_DATA(&control.header), sizeof left);
}

CASE(a_read_counts_what_is_left_and_keeps_its_lane, ANCHORED)
{
    pair p = new_pair();
    set_int(p.server, IPPROTO_TCP, TCP_INQ, 1);
    say(p.client, "abcde");
    await(p.server, POLLIN);
    EQUAL(read_with_count(p.server, 1, 1), 4);
    struct msghdr without_room = {NULL, 0, &(struct iovec){&(char){0}, 1}, 1, NULL, 0, 0};
    CHECK(recvmsg(p.server, &without_room, 0) == 1 && without_room.msg_flags == MSG_CTRUNC);
    EQUAL(read_with_count(p.server, 8, 3), 0);
    EQUAL(takes_lane(p.client, p.server), on_lane);
    say(p.client, "z");
    OK(shutdown(p.client, SHUT_WR));
    await(p.server, POLLRDHUP);
    EQUAL(read_with_count(p.server, 8, 1), 1);
}

CASE(a_batch_keeps_its_lane, ANCHORED)
{
    pair p = new_pair();
    struct mmsghdr one = {{.msg_iov = &(struct iovec){(char[2]){0}, 2}, .msg_iovlen = 1}, 0}, messages[] = {one, one, one};
    say(p.client, "abc");
    await(p.server, POLLIN);
    CHECK(recvmmsg(p.server, messages, 3, MSG_WAITFORONE, NULL) == 2 && messages[1].msg_len == 1);
    EQUAL(takes_lane(p.client, p.server), on_lane);
}

CASE(zero_copy_needs_the_kernel_only_once_it_is_used, ANCHORED)
{
    char space[200];
    pair p = new_pair();
    set_int(p.client, SOL_SOCKET, SO_ZEROCOPY, 1);
    EQUAL(takes_lane(p.client, p.server), on_lane);
    say(p.client, "lane, ");
    EQUAL(send(p.client, "kernel", 6, MSG_ZEROCOPY), 6);
    hear(p.server, "lane, kernel");
    await(p.client, POLLERR);
    OK(recvmsg(p.client, &(struct msghdr){.msg_control = space, .msg_controllen = sizeof space}, MSG_ERRQUEUE));
}

CASE(posix_aio_reads, ANCHORED)
{
    unsigned char got[100];
    pair p = half_read_pair();
    struct aiocb request = {.aio_fildes = p.server, .aio_buf = got, .aio_nbytes = sizeof got};
    OK(aio_read(&request));
    OK(aio_suspend((const struct aiocb *[]){&request}, 1, NULL));
    EQUAL(aio_return(&request), sizeof got);
    check_pattern(pattern_sent_by(p.client), READ, got, sizeof got);
    expect_the_rest(p, READ + sizeof got);
}

CASE(sigio_arrives, ANCHORED)
{
    sigset_t set;
    pair p = new_pair();
    CHECK(!sigemptyset(&set) && !sigaddset(&set, SIGIO) && !sigprocmask(SIG_BLOCK, &set, NULL));
    OK(fcntl(p.server, F_SETOWN, getpid()) || fcntl(p.server, F_SETFL, O_ASYNC));
    say(p.client, "x");
    EQUAL(sigtimedwait(&set, NULL, &(struct timespec){PATIENCE_MS / 1000, 0}), SIGIO);
    hear(p.server, "x");
}

CASE(calls_through_syscall_stay_on_the_lane, ANCHORED)
{
    unsigned char got[100];
    pair p = half_read_pair();
    EQUAL(syscall(SYS_read, p.server, got, sizeof got), sizeof got);
    check_pattern(pattern_sent_by(p.client), READ, got, sizeof got);
    EQUAL(syscall(SYS_write, p.server, "raw", 3), 3);
    hear(p.client, "raw");
    expect_the_rest(p, READ + sizeof got);
    EQUAL(takes_lane(p.client, p.server), on_lane);
}

CASE(a_socket_that_was_used_past_the_hooks_stays_on_tcp, ANCHORED)
{
    int listener = new_listener(), client = dial(listener), server = accept(listener, NULL, NULL);
    events_now(server);
    for (int i = 0; i < 100; i++) {
        EQUAL(unseen_call(SYS_write, client, (long)"raw", 3, 0, 0), 3);
        hear(server, "raw");
        CHECK(!takes_lane(client, server));
        sleep_ms(2);
    }
}

CASE(a_write_past_the_hooks_on_a_lane_resets, LANE_ONLY)
{
    pair p = new_pair();
    EQUAL(unseen_call(SYS_write, p.client, (long)"raw", 3, 0, 0), 3);
    FAILS(read(p.server, &(char){0}, 1), ECONNRESET);
}

CASE(a_read_past_the_hooks_gets_its_bytes_in_the_end, ANCHORED)
{
    unsigned char got[SENT];
    pair p = half_read_pair();
    EQUAL(unseen_call(SYS_read, p.server, (long)got, 100, 0, 0), 100);
    check_pattern(pattern_sent_by(p.client), READ, got, 100);
    expect_the_rest(p, READ + 100);
}

CASE(a_close_past_the_hooks_ends_the_stream, ANCHORED)
{
    pair p = new_pair();
    OK(unseen_call(SYS_close, p.client, 0, 0, 0, 0));
    EQUAL(read(p.server, &(char){0}, 1), 0);
}

/* The child does something to itself with unread bytes waiting, and then echoes. */
static void (*change)(void);

static void change_then_echo(int fd)
{
    expect_pattern(fd, 0, READ);
    change();
    echo(fd);
    syscall(SYS_exit, 0);
}

static int survives(void (*what)(void))
{
    pid_t child;
    change = what;
    int fd = pair_with_child(change_then_echo, &child);
    send_pattern(fd, 0, SENT);
    expect_echoed_pattern(fd, READ, SENT - READ);
    for (int i = 0; i < 100; i++)
        echoes_on_lane(fd);
    return fd;
}

static void drop_root(void)
{
    if (!geteuid())
        OK(prctl(PR_SET_KEEPCAPS, 1) || setgroups(0, NULL) || setgid(65534) || setuid(65534));
    else
        OK(setuid(getuid()));
}

static void keep_capabilities(void)
{
    OK(prctl(PR_SET_KEEPCAPS, 1));
}

/* To the kernel these are new credentials too, and the thread's queue pairs are no longer its own. */
CASE(a_prctl_that_changes_credentials_ends_an_rdma_lane_at_once, ANCHORED)
{
    bool has_lane = echoes_on_lane(survives(keep_capabilities));
    CHECK(!on_lane || has_lane == !on_rdma_lane);
}

CASE(dropping_root_keeps_the_stream, ANCHORED)
{
    bool has_lane = echoes_on_lane(survives(drop_root));
    CHECK(!on_lane || has_lane == !on_rdma_lane);
}

/* The kernel refuses both of these to a process with a second thread; a sandbox may refuse the second anyway. */
static void new_namespaces(void)
{
    OK(unshare(CLONE_VM));
    CHECK(!unshare(CLONE_NEWUSER | CLONE_NEWNET) || errno != EINVAL);
}

CASE(unshare_finds_one_thread, ANCHORED)
{
    CHECK(!echoes_on_lane(survives(new_namespaces)));
}

static void only_read_and_write(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_read, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_write, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_exit, 1, 0),
        BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof rules / sizeof *rules, rules};
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
}

CASE(seccomp_sees_only_the_programs_own_calls, ANCHORED)
{
    int status, fd = survives(only_read_and_write);
    OK(shutdown(fd, SHUT_WR));
    CHECK(wait(&status) > 0);
    EQUAL(status, 0);
}
