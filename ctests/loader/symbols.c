/* The preload must leave the dynamic loader, and the binding of symbols, as the program expects them. */
#include "busy.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>

/* The program's run path finds these, which it only does if `dlopen` sees the program as its caller. */
static void *load(const char *name)
{
    void *handle = dlopen(name, RTLD_NOW);
    CHECK(handle);
    return handle;
}

static bool is_in(const void *function, const char *library)
{
    Dl_info info;
    return dladdr(function, &info) && strstr(info.dli_fname, library);
}

static void constructor_waits(void)
{
    load("waiting_plugin.so");
}

static void dlerror_survives(void)
{
    CHECK(!dlopen("libmissing.so", RTLD_NOW));
    CHECK(poll(NULL, 0, 0) == 0 && !close(busy_connection()));
    const char *text = dlerror();
    CHECK(text && strstr(text, "libmissing.so"));
}

static void own_functions(void)
{
    bool (*reaches_own_functions)(void) = dlsym(load("liblibrary.so"), "reaches_own_functions");
    CHECK(reaches_own_functions());
    CHECK(!dlsym(RTLD_DEFAULT, "rread"));
    CHECK(dlopen("liblibrary.so", RTLD_NOW | RTLD_GLOBAL) && is_in(dlsym(RTLD_DEFAULT, "rread"), "liblibrary"));
}

/* The plug-in is linked with librdmacm. Under the preload, every way to the rsocket API leads to one engine. */
static void rsocket_api(void)
{
    const char *provider = getenv("EXPECT_LANE") ? "librsock_preload" : "librdmacm";
    void *(*linked_rsocket)(void) = dlsym(load("stock_user.so"), "linked_rsocket");
    CHECK(is_in(linked_rsocket(), provider));
    if (!getenv("EXPECT_LANE"))
        return;
    CHECK(is_in(dlsym(RTLD_DEFAULT, "rsocket"), provider));

    ssize_t (*rwrite)(int, const void *, size_t) = dlsym(load(getenv("LIBRSOCK")), "rwrite");
    int fd = busy_connection();
    long before = kernel_tcp_counter(fd, KERNEL_BYTES_SENT);
    char byte;
    CHECK(is_in(rwrite, "librsock.so") && rwrite(fd, "r", 1) == 1 && read(fd, &byte, 1) == 1 && byte == 'r');
    CHECK(kernel_tcp_counter(fd, KERNEL_BYTES_SENT) == before);
}

extern int pidfd_spawnp() __attribute__((weak));

static void nothing_new_appears(void)
{
    void *libc = load("libc.so.6");
    CHECK(!dlsym(RTLD_DEFAULT, "pidfd_spawn") == !dlsym(libc, "pidfd_spawn"));
    CHECK(!pidfd_spawnp || dlsym(libc, "pidfd_spawnp"));
}

#ifdef __x86_64__
__typeof__(posix_spawn) old_spawn, old_spawnp;
__asm__(".symver old_spawn, posix_spawn@GLIBC_2.2.5\n.symver old_spawnp, posix_spawnp@GLIBC_2.2.5");
#endif

/* Only the old versions give the shell a file that is no program. */
static void spawn_versions(void)
{
    char *arguments[] = {"./no_interpreter", NULL};
    int script = open(arguments[0], O_WRONLY | O_CREAT, 0755);
    pid_t child;
    CHECK(write(script, "exit 0\n", 7) == 7 && !close(script));
    CHECK(posix_spawn(&child, arguments[0], NULL, NULL, arguments, environ) == ENOEXEC);
    CHECK(posix_spawnp(&child, arguments[0], NULL, NULL, arguments, environ) == ENOEXEC);
#ifdef __x86_64__
    CHECK(!old_spawn(&child, arguments[0], NULL, NULL, arguments, environ) && succeeds(child));
    CHECK(!old_spawnp(&child, arguments[0], NULL, NULL, arguments, environ) && succeeds(child));
#endif
}

static void later_interposer(void)
{
    const volatile int *calls = dlsym(RTLD_DEFAULT, "interposed_calls");
    int before = *calls;
    CHECK(write(open("/dev/null", O_WRONLY), "x", 1) == 1 && *calls == before + 1);
    CHECK(!sigaction(SIGUSR1, &(struct sigaction){.sa_handler = _exit}, NULL) && *calls == before + 2);
    CHECK(posix_spawn(NULL, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, environ) == EDOM);
}

int main(int count, char **arguments)
{
    static const struct named_case cases[] = {
        {"constructor_waits", constructor_waits},     {"dlerror_survives", dlerror_survives},
        {"own_functions", own_functions},             {"rsocket_api", rsocket_api},
        {"nothing_new_appears", nothing_new_appears}, {"spawn_versions", spawn_versions},
        {"later_interposer", later_interposer},
    };
    return count != 2 || run_case(cases, COUNT(cases), arguments[1]);
}
