/* Another preload, without symbol versions, that reaches the C library through second names. It counts its calls. */
#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <unistd.h>

ssize_t __write(int fd, const void *bytes, size_t len);
int __sigaction(int signal, const struct sigaction *action, struct sigaction *old);

int interposed_calls;

ssize_t write(int fd, const void *bytes, size_t len)
{
    interposed_calls++;
    return __write(fd, bytes, len);
}

int sigaction(int signal, const struct sigaction *action, struct sigaction *old)
{
    interposed_calls++;
    return __sigaction(signal, action, old);
}

#pragma GCC diagnostic ignored "-Wunused-parameter"
int posix_spawn(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[])
{
    return EDOM;
}
