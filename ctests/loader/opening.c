/* Functions that make descriptors, and `closefrom`. */
#include "busy.h"
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <mntent.h>
#include <pthread.h>
#include <pty.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/timerfd.h>

int __open_2(const char *, int), __openat64_2(int, const char *, int);

static void *past_hooks(const char *name)
{
    return dlsym(dlopen("libc.so.6", RTLD_NOW), name);
}

/* Returns a copy of `fd` that has travelled over the socket pair. */
static int passed(const int pair[2], int fd)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct msghdr message = {.msg_control = control, .msg_controllen = sizeof control};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &fd, sizeof fd);
    CHECK(sendmsg(pair[0], &message, 0) == 0 && recvmsg(pair[1], &message, 0) == 0);
    memcpy(&fd, CMSG_DATA(header), sizeof fd);
    return fd;
}

/* A socket is closed where no hook sees it. Whatever takes its number next must not lead to the old peer. */
static void numbers_are_reused(void)
{
    int (*close_unseen)(int) = past_hooks("close");
    int fd = busy_connection(), null = open("/dev/null", O_RDONLY), carrier[2], pair[2];
    char name[] = "file.XXXXXX", suffixed[] = "file.XXXXXX.c";
    sigset_t none = {0};
    CHECK(!socketpair(AF_UNIX, SOCK_DGRAM, 0, carrier));
#define REUSES(call)                                                                                   \
    do {                                                                                               \
        int number = dup(fd);                                                                          \
        CHECK(echoes(number) && !close_unseen(number));                                                \
        CHECK((call) == number && send(number, "x", 1, 0) == -1 && errno == ENOTSOCK);                 \
    } while (0)
    REUSES(open("/dev/null", O_RDONLY));
    REUSES(__open_2("/dev/null", O_RDONLY));
    REUSES(openat64(AT_FDCWD, "/dev/null", O_RDONLY));
    REUSES(__openat64_2(AT_FDCWD, "/dev/null", O_RDONLY));
    REUSES(creat("/dev/null", 0));
    REUSES(fileno(fopen("/dev/null", "r")));
    REUSES(fileno(setmntent("/dev/null", "r")));
    REUSES(fileno(tmpfile()));
    REUSES(dirfd(opendir("/")));
    REUSES(mkstemp(name));
    REUSES(mkostemps(suffixed, 2, O_CLOEXEC));
    REUSES(pipe(pair) ? -1 : pair[0]);
    REUSES(pipe2(pair, 0) ? -1 : pair[0]);
    REUSES(openpty(&pair[0], &pair[1], NULL, NULL, NULL) ? -1 : pair[0]);
    REUSES(posix_openpt(O_RDWR));
    REUSES(eventfd(0, 0));
    REUSES(signalfd(-1, &none, 0));
    REUSES(timerfd_create(CLOCK_MONOTONIC, 0));
    REUSES(inotify_init1(0));
    REUSES(memfd_create("file", 0));
    REUSES(passed(carrier, null));
    REUSES(syscall(SYS_openat, AT_FDCWD, "/dev/null", O_RDONLY));
    REUSES(syscall(SYS_pipe2, pair, 0) ? -1 : pair[0]);
    REUSES(syscall(SYS_pidfd_open, getpid(), 0));
    REUSES(syscall(SYS_dup, null));
    CHECK(echoes(fd));
}

static void *open_fifo(void *path)
{
    open(path, O_RDONLY);
    return NULL;
}

static void open_is_unchanged(void)
{
    int fd = busy_connection();
    struct stat file;
    umask(0);
    errno = EDOM;
    CHECK(!fstat(openat(AT_FDCWD, "made", O_CREAT | O_EXCL, 0654), &file) && (file.st_mode & 0777) == 0654);
    CHECK(errno == EDOM && !unlink("made") && open("made", O_RDONLY) == -1 && errno == ENOENT);

    pthread_t thread;
    void *result;
    CHECK(!mkfifo("made", 0600) && !pthread_create(&thread, NULL, open_fifo, "made"));
    usleep(20000);
    CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
    CHECK(!unlink("made") && echoes(fd));
}

/* The last descriptors are rsock's, so `mkstemp` fails once, after it has filled in its template. */
static void temporary_file_at_the_limit(void)
{
    int (*dup_unseen)(int) = past_hooks("dup");
    char name[] = "file.XXXXXX";
    CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){200, 200}));
    int fd = busy_connection();
    while (dup_unseen(0) >= 0) {}
    CHECK(getenv("EXPECT_LANE") ? mkstemp(name) >= 0 : mkstemp(name) == -1 && errno == EMFILE);
    CHECK(echoes(fd));
}

/* The filter is installed past the hooks, so that it looks like a kernel before 5.9. */
static void closefrom_without_close_range(void)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_close_range, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    int (*prctl_unseen)(int, ...) = past_hooks("prctl");
    int kept = busy_connection();
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK(!prctl_unseen(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(filter), filter}));
    CHECK(dup2(kept, 50) == 50 && dup2(0, 300) == 300 && !setrlimit(RLIMIT_NOFILE, &(struct rlimit){100, 100}));
    closefrom(kept + 1);
    CHECK(fcntl(300, F_GETFD) == -1 && !echoes(50) && errno == EBADF && echoes(kept));
}

int main(int count, char **arguments)
{
    static const struct named_case cases[] = {
        {"numbers_are_reused", numbers_are_reused},
        {"open_is_unchanged", open_is_unchanged},
        {"temporary_file_at_the_limit", temporary_file_at_the_limit},
        {"closefrom_without_close_range", closefrom_without_close_range},
    };
    return count != 2 || run_case(cases, COUNT(cases), arguments[1]);
}
