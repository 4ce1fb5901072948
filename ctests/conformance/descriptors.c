/* Calls that only the preload has: duplicates, ioctls, files and batches. */
#include "harness.h"

#include <linux/sockios.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>

static char byte;

CASE(the_last_duplicate_closes, 0)
{
    pair p = new_pair();
    int copies[] = {p.client, dup(p.client), dup2(p.client, 50), dup3(p.client, 51, O_CLOEXEC),
                    fcntl(p.client, F_DUPFD_CLOEXEC, 60), fcntl64(p.client, F_DUPFD, 60)};
    CHECK(copies[2] == 50 && copies[5] == 61 && fcntl(51, F_GETFD) == FD_CLOEXEC && !fcntl(50, F_GETFD));
    set_nonblocking(50);
    FAILS(read(61, &byte, 1), EAGAIN);
    FAILS(dup2(999, 50), EBADF);
    for (int i = 0; i < 6; i++) {
        EQUAL(events_now(p.server), POLLOUT);
        say(copies[i], "x");
        hear(p.server, "x");
        OK(close(copies[i]));
    }
    EQUAL(read(p.server, &byte, 1), 0);
}

CASE(every_way_to_close_frees_the_number, 0)
{
    int zero = open("/dev/zero", O_RDONLY);
    for (int way = 0; way < 5; way++) {
        pair p = new_pair();
        int fd = dup2(p.client, 100);
        OK(close(p.client));
        switch (way) {
        case 0: OK(syscall(SYS_close, fd)); break;
        case 1: OK(fclose(fdopen(fd, "r"))); break;
        case 2: OK(close_range(fd, ~0U, 0)); break;
        case 3: closefrom(fd); break;
        default: EQUAL(dup2(zero, fd), fd);
        }
        EQUAL(read(p.server, &byte, 1), 0);
        EQUAL(syscall(SYS_fcntl, zero, F_DUPFD, fd), way < 4 ? fd : fd + 1);
        byte = 1;
        CHECK(read(fd, &byte, 1) == 1 && byte == 0);
        OK(close(fd));
    }
}

CASE(own_descriptors_are_out_of_the_way, 0)
{
    closefrom(3);
    pair p = new_pair();
    CHECK(p.client == 4 && p.server == 5);
    for (int fd = 3; fd < 20; fd += fd == 3 ? 3 : 1)
        EQUAL(open("/dev/null", O_RDONLY), fd);
    for (int fd = 20; fd < 5000; fd++)
        FAILS(close(fd), EBADF);
    say(p.client, "still here");
    hear(p.server, "still here");
    new_pair();
}

CASE(accept_at_the_descriptor_limit, 0)
{
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, 128}));
    int listener = new_listener(), last = -1;
    say(dial(listener), "queued");
    await(listener, POLLIN);
    for (int fd; (fd = dup(0)) >= 0;)
        last = fd;
    FAILS(accept(listener, NULL, NULL), EMFILE);
    OK(close(last));
    hear(accept(listener, NULL, NULL), "queued");
}

CASE(vfork_and_system_leave_the_parent_intact, 0)
{
    pair p = new_pair();
    pid_t child = vfork();
    if (!child) {
        close(p.client);
        dup2(0, p.server);
        _exit(0);
    }
    expect_exit(child, 0);
    OK(system("true"));
    say(p.client, "intact");
    hear(p.server, "intact");
}

CASE(ioctls_and_accept_flags, 0)
{
    int listener = new_listener(), client = dial(listener), count = -1;
    FAILS(accept4(listener, NULL, NULL, 1), EINVAL);
    int server = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    CHECK(fcntl(server, F_GETFL) & O_NONBLOCK && fcntl(server, F_GETFD) == FD_CLOEXEC);
    FAILS(read(server, &byte, 1), EAGAIN);
    say(client, "seven b");
    await(server, POLLIN);
    CHECK(!ioctl(server, FIONREAD, &count) && count == 7);
    CHECK(!ioctl(server, SIOCOUTQ, &count) && count == 0);
    FAILS(ioctl(listener, FIONREAD, &count), EINVAL);
    OK(ioctl(client, FIONBIO, &(int){1}));
    FAILS(read(client, &byte, 1), EAGAIN);
}

enum { FILE_SIZE = 1 << 20 };

static void *expect_file(void *fd)
{
    expect_pattern(FD(fd), 100, 500);
    expect_pattern(FD(fd), 0, FILE_SIZE);
    return NULL;
}

CASE(files_are_sent, 0)
{
    pair p = new_pair();
    int file = memfd_create("data", 0);
    static char bytes[FILE_SIZE];
    copy_pattern(pattern_sent_by(p.client), 0, bytes, FILE_SIZE);
    EQUAL(pwrite(file, bytes, FILE_SIZE, 0), FILE_SIZE);
    pthread_t reader = spawn(expect_file, p.server);
    off_t offset = 100;
    EQUAL(sendfile(p.client, file, &offset, 500), 500);
    CHECK(offset == 600 && lseek(file, 0, SEEK_CUR) == 0);
    EQUAL(sendfile(p.client, file, NULL, 2 * FILE_SIZE), FILE_SIZE);
    EQUAL(lseek(file, 0, SEEK_CUR), FILE_SIZE);
    EQUAL(sendfile(p.client, file, NULL, 1), 0);
    EQUAL(sendfile(p.client, file, &offset, 0), 0);
    FAILS(sendfile(p.client, 999, NULL, 1), EBADF);
    join(reader);
}

CASE(batches_of_messages, 0)
{
    pair p = new_pair();
    char got[3][4] = {""};
    struct iovec out[] = {{"abc", 3}, {"de", 2}}, in[] = {{got[0], 3}, {got[1], 3}, {got[2], 3}};
    struct mmsghdr messages[3] = {0};
    for (int i = 0; i < 2; i++)
        messages[i].msg_hdr = (struct msghdr){.msg_iov = &out[i], .msg_iovlen = 1};
    EQUAL(sendmmsg(p.client, messages, 2, 0), 2);
    CHECK(messages[0].msg_len == 3 && messages[1].msg_len == 2);
    EQUAL(recv(p.server, got, 5, MSG_PEEK | MSG_WAITALL), 5);
    memset(got, 0, sizeof got);
    for (int i = 0; i < 3; i++)
        messages[i].msg_hdr = (struct msghdr){.msg_iov = &in[i], .msg_iovlen = 1};
    EQUAL(recvmmsg(p.server, messages, 3, MSG_WAITFORONE, NULL), 2);
    CHECK(!strcmp(got[0], "abc") && !strcmp(got[1], "de") && messages[1].msg_len == 2);
}

static pthread_t receiver;

static void *reset_soon(void *fd)
{
    await_asleep(receiver);
    OK(setsockopt(FD(fd), SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)) || close(FD(fd)));
    return NULL;
}

/* Unlike any other read, recvmmsg reports an error ahead of the data. */
CASE(a_batch_loses_no_reset, 0)
{
    pair early = new_pair(), late = new_pair();
    char got[8];
    struct iovec in = {got, sizeof got};
    struct mmsghdr one = {{.msg_iov = &in, .msg_iovlen = 1}, 0}, messages[] = {one, one};
    receiver = pthread_self();
    say(early.client, "data");
    say(late.client, "data");
    await(early.server, POLLIN);
    join(spawn(reset_soon, early.client));
    await(early.server, POLLHUP);
    FAILS(recvmmsg(early.server, messages, 2, 0, NULL), ECONNRESET);
    hear(early.server, "data");

    EQUAL(recvmmsg(late.server, messages, 1, MSG_PEEK, NULL), 1);
    pthread_t thread = spawn(reset_soon, late.client);
    EQUAL(recvmmsg(late.server, messages, 2, 0, NULL), 1);
    FAILS(read(late.server, got, 1), ECONNRESET);
    join(thread);
}

/* Lengths that the compiler cannot see make it call the __*_chk forms. */
CASE(fortified_calls, 0)
{
    pair p = new_pair();
    volatile size_t one = 1;
    char got[4];
    struct pollfd fds[2] = {{p.server, POLLIN, 0}};
    say(p.client, "abc");
    CHECK(poll(fds, one, PATIENCE_MS) == 1 && fds[0].revents == POLLIN);
    CHECK(ppoll(fds, one, NULL, NULL) == 1 && fds[0].revents == POLLIN);
    CHECK(read(p.server, got, one) == 1 && got[0] == 'a');
    CHECK(recv(p.server, got, one, 0) == 1 && got[0] == 'b');
    CHECK(recvfrom(p.server, got, one, 0, NULL, NULL) == 1 && got[0] == 'c');
}

static void *read_one(void *fd)
{
    return (void *)(long)(read(FD(fd), &byte, 1) == 1 ? 0 : errno);
}

CASE(close_under_a_blocked_reader, 0)
{
    pair p = new_pair();
    pthread_t reader = spawn(read_one, p.server);
    await_asleep(reader);
    OK(close(p.server));
    say(p.client, "x");
    EQUAL(join(reader), 0);
    EQUAL(read(p.client, &byte, 1), 0);
}

/* Known differences: each must fail, and must not pretend. */
CASE(what_native_connections_refuse, RDMA_ONLY)
{
    pair p = new_pair();
    int ends[2];
    OK(pipe(ends));
    signal(SIGPIPE, SIG_IGN);
    if (!on_sdp)
        FAILS(send(p.client, "x", 1, MSG_OOB), EOPNOTSUPP);
    FAILS(splice(p.client, NULL, ends[1], NULL, 1, 0), ENOTCONN);
    FAILS(dprintf(p.client, "x"), EPIPE);
    say(p.client, "unharmed");
    hear(p.server, "unharmed");
}
