/* Ways in which a program's bytes could go round the preload's hooks. */
#include "busy.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <wordexp.h>

/* The first three are in library.c, and the rest are second names in the C library. */
bool reaches_own_functions(void);
long rcmd(long job);
extern void (*last_words)(void);
int __close(int), __dup2(int, int), __fcntl(int, int, ...);
FILE *_IO_fdopen(int, const char *), *_IO_popen(const char *, const char *);

enum { CHILD_FD = 9, FAREWELL_LEN = 2000000 };
static char *child_arguments[] = {"./bypasses", "child", NULL};
static int farewell_fd;

/* Another program that has inherited the connection. */
static void child(void)
{
    CHECK(echoes(CHILD_FD) && puts("echoed") > 0);
}

static void linked_functions(void)
{
    CHECK(reaches_own_functions() && rcmd(1) == 1L << 40);
}

static void use_through(void *plugin, int fd)
{
    CHECK(plugin);
    bool (*echoes_in_library)(int) = dlsym(plugin, "echoes_in_library");
    CHECK(echoes_in_library(fd) && echoes(fd));
    unsetenv("EXPECT_LANE");
    int later = busy_connection();
    for (int round = 0; round < 200; round++)
        CHECK(echoes(later) && echoes_in_library(later));
}

static void deep_binding(void)
{
    int fd = busy_connection();
    use_through(dlopen("plugin.so", RTLD_NOW | RTLD_DEEPBIND), fd);
}

static void new_namespace(void)
{
    int fd = busy_connection();
    use_through(dlmopen(LM_ID_NEWLM, "./plugin.so", RTLD_NOW), fd);
}

static posix_spawn_file_actions_t actions_with_socket(void)
{
    posix_spawn_file_actions_t actions;
    CHECK(!posix_spawn_file_actions_init(&actions));
    CHECK(!posix_spawn_file_actions_addopen(&actions, 1, "/dev/null", O_WRONLY, 0));
    CHECK(!posix_spawn_file_actions_adddup2(&actions, connect_to(echo_to_the_end, SOCK_CLOEXEC), CHILD_FD));
    return actions;
}

static void moved_actions(void)
{
    posix_spawn_file_actions_t actions[2] = {actions_with_socket()};
    pid_t spawned;
    actions[1] = actions[0];
    CHECK(!posix_spawn(&spawned, child_arguments[0], &actions[1], NULL, child_arguments, environ) && succeeds(spawned));
}

static void spawn_with_pidfd(void)
{
    __typeof__(posix_spawn) *pidfd_spawn = dlsym(RTLD_DEFAULT, "pidfd_spawn");
    if (!pidfd_spawn) {
        puts("skipped: this C library has no pidfd_spawn");
        return;
    }
    posix_spawn_file_actions_t actions = actions_with_socket();
    siginfo_t ending;
    int pidfd;
    CHECK(!pidfd_spawn(&pidfd, child_arguments[0], &actions, NULL, child_arguments, environ));
    CHECK(!waitid(P_PIDFD, pidfd, &ending, WEXITED) && ending.si_status == 0);
}

static void command_substitution(void)
{
    wordexp_t words;
    CHECK(dup2(busy_connection(), CHILD_FD) == CHILD_FD);
    CHECK(!wordexp("$(./bypasses child)", &words, 0) && words.we_wordc == 1 && !strcmp(words.we_wordv[0], "echoed"));
}

static void second_names(void)
{
    int fd = busy_connection();
    CHECK(__dup2(fd, CHILD_FD) == CHILD_FD && echoes(CHILD_FD));
    int copy = __fcntl(fd, F_DUPFD, 20);
    CHECK(echoes(copy) && !__close(copy) && !echoes(copy) && errno == EBADF);
    FILE *output = _IO_popen("./bypasses child", "r");
    CHECK(fgetc(output) == 'e' && !pclose(output));

    FILE *stream = _IO_fdopen(busy_connection(), "r+");
    CHECK(fputc('s', stream) == 's' && !fflush(stream) && fgetc(stream) == 's');

    eventfd_t value;
    fd = busy_connection();
    CHECK(!eventfd_write(fd, 77) && recv(fd, &value, sizeof value, MSG_WAITALL) == sizeof value && value == 77);
}

static void through_syscall(void)
{
    struct sockaddr_in address;
    int listener = listen_anywhere(&address);
    if (fork() == 0) {
        echo_to_the_end(syscall(SYS_accept, listener, NULL, NULL));
        exit(0);
    }
    int fd = syscall(SYS_socket, AF_INET, SOCK_STREAM, 0), set = syscall(SYS_epoll_create1, 0);
    struct epoll_event event = {.events = EPOLLIN};
    CHECK(!syscall(SYS_connect, fd, &address, sizeof address));
    warm_up(fd);
    CHECK(!epoll_ctl(set, EPOLL_CTL_ADD, fd, &event) && write(fd, "e", 1) == 1 && epoll_wait(set, &event, 1, -1) == 1);
}

/* Echoes the warm-up. It then answers the first byte of the farewell, counts the rest, and prints how they ended. */
static void count_farewell(int fd)
{
    static char block[65536];
    long got, total = 0;
    while (read(fd, block, 1) == 1 && write(fd, block, 1) == 1 && block[0] == '.') {}
    while ((got = read(fd, block, sizeof block)) > 0)
        total += got;
    puts(got == 0 && total == FAREWELL_LEN ? "whole farewell" : "broken farewell");
}

static void say_farewell(void)
{
    static char farewell[FAREWELL_LEN];
    char byte;
    CHECK(read(farewell_fd, &byte, 1) == 1 && byte == '!');
    CHECK(write(farewell_fd, farewell, sizeof farewell) == sizeof farewell);
}

/* Leaves an answer unread. A socket that is closed in this state resets its peer. */
static void prepare_farewell(void)
{
    char byte;
    farewell_fd = connect_to(count_farewell, 0);
    CHECK(write(farewell_fd, "!", 1) == 1 && recv(farewell_fd, &byte, 1, MSG_PEEK) == 1);
}

static void farewell_in_destructor(void)
{
    prepare_farewell();
    last_words = say_farewell;
}

static void farewell_in_quick_exit(void)
{
    farewell_in_destructor();
    quick_exit(0);
}

static ssize_t flush_farewell(void *cookie, const char *bytes, size_t len)
{
    (void)cookie, (void)bytes;
    say_farewell();
    return len;
}

static void farewell_in_stream(void)
{
    prepare_farewell();
    CHECK(fputc('x', fopencookie(NULL, "w", (cookie_io_functions_t){.write = flush_farewell})) == 'x');
}

int main(int count, char **arguments)
{
    static const struct named_case cases[] = {
        {"child", child},
        {"linked_functions", linked_functions},
        {"deep_binding", deep_binding},
        {"new_namespace", new_namespace},
        {"moved_actions", moved_actions},
        {"spawn_with_pidfd", spawn_with_pidfd},
        {"command_substitution", command_substitution},
        {"second_names", second_names},
        {"through_syscall", through_syscall},
        {"farewell_in_destructor", farewell_in_destructor},
        {"farewell_in_quick_exit", farewell_in_quick_exit},
        {"farewell_in_stream", farewell_in_stream},
    };
    return count != 2 || run_case(cases, COUNT(cases), arguments[1]);
}
