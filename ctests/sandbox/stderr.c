/* stderr CASE: makes descriptor 2 something hazardous, and then has rsock log. Run it with RSOCK_LOG=1. */
#include <pty.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "common.h"

#define CASE(name) if (!strcmp(argv[1], name) && (is_known = true))

/* rsock logs each connection as it is closed. */
static void provoke_lines(int count) {
    while (count--) {
        int fd = dial();
        chat(fd, 1);
        close(fd);
    }
}

static int new_file(void) { return open("/tmp", O_TMPFILE | O_RDWR | O_APPEND, 0600); }

static long size_of(int fd) {
    struct stat file;
    REQUIRE(fstat(fd, &file) == 0);
    return file.st_size;
}

static int unread(int fd) {
    int count;
    REQUIRE(ioctl(fd, FIONREAD, &count) == 0);
    return count;
}

static void redirect(int fd) { REQUIRE(dup2(fd, 2) == 2); }

static void fill(int fd) {
    REQUIRE(fcntl(fd, F_SETFL, O_NONBLOCK) == 0);
    while (write(fd, "12345678", 8) > 0) {}
    REQUIRE(fcntl(fd, F_SETFL, 0) == 0);
}

/* Runs in a background process group of a terminal that stops such a group when it writes. */
static void log_in_background(void) {
    int master, terminal, status;
    struct termios modes;
    REQUIRE(setsid() > 0 && openpty(&master, &terminal, NULL, NULL, NULL) == 0 && ioctl(terminal, TIOCSCTTY, 0) == 0);
    REQUIRE(tcgetattr(terminal, &modes) == 0);
    modes.c_lflag |= TOSTOP;
    REQUIRE(tcsetattr(terminal, TCSANOW, &modes) == 0);
    if (fork() == 0) setpgid(0, 0), redirect(terminal), provoke_lines(1), exit(0);
    pid_t child = waitpid(-1, &status, WUNTRACED);
    if (WIFSTOPPED(status)) kill(child, SIGKILL);
    REQUIRE(status == 0);
    exit(0);
}

int main(int argc, char **argv) {
    bool is_known = false, expects_lines = getenv("LD_PRELOAD");
    int ends[2], status;
    REQUIRE(argc == 2);
    signal(SIGPIPE, SIG_DFL), signal(SIGXFSZ, SIG_DFL), signal(SIGTTOU, SIG_DFL), alarm(30);
    CASE("log-file") {
        redirect(new_file()), provoke_lines(1);
        REQUIRE((size_of(2) > 0) == expects_lines);
    }
    CASE("journal") {
        REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
        redirect(ends[0]), provoke_lines(1);
        REQUIRE((unread(ends[1]) > 0) == expects_lines);
        fill(2), provoke_lines(1);
        close(ends[1]), provoke_lines(1);
    }
    CASE("limited-file") {
        static char own_output[500];
        redirect(new_file());
        REQUIRE(setrlimit(RLIMIT_FSIZE, &(struct rlimit){1000, 1000}) == 0);
        provoke_lines(30);
        REQUIRE(write(2, own_output, sizeof own_output) == sizeof own_output);
    }
    CASE("broken-pipe") {
        REQUIRE(pipe(ends) == 0);
        redirect(ends[1]), close(ends[0]), provoke_lines(1);
    }
    CASE("unread-pipe") {
        REQUIRE(pipe(ends) == 0 && fcntl(ends[1], F_SETPIPE_SZ, 8192) > 0);
        redirect(ends[1]), provoke_lines(150);
        REQUIRE((unread(ends[0]) > 0) == expects_lines && write(2, "the program's own line\n", 23) == 23);
        fill(2), provoke_lines(1);
    }
    CASE("data-file") {
        REQUIRE(close(2) == 0 && new_file() == 2);
        provoke_lines(1);
        REQUIRE(size_of(2) == 0);
    }
    CASE("connection") {
        redirect(dial()), provoke_lines(1);
        chat(2, 3);
    }
    CASE("background") {
        if (fork() == 0) log_in_background();
        REQUIRE(wait(&status) > 0 && status == 0);
    }
    REQUIRE(is_known);
}
