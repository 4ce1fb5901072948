/* Listeners and connections across fork. */
#include "harness.h"

#include <grp.h>

/* Serves one connection at a time, by telling it the worker's pid. */
static pid_t start_worker(int listener, bool drops_root)
{
    pid_t pid = fork();
    if (pid)
        return pid;
    if (drops_root && !geteuid())
        OK(setuid(65534));
    for (pid = getpid();;) {
        int fd = accept(listener, NULL, NULL);
        EQUAL(write(fd, &pid, sizeof pid), sizeof pid);
        EQUAL(read(fd, &(char){0}, 1), 0);
        OK(close(fd));
    }
}

static int served_by(address a, pid_t *worker)
{
    int fd = new_socket();
    OK(connect_to(fd, a));
    EQUAL(recv(fd, worker, sizeof *worker, MSG_WAITALL), sizeof *worker);
    return fd;
}

CASE(every_worker_accepts, 0)
{
    int listener = new_listener();
    pid_t a = start_worker(listener, true), b = start_worker(listener, false), first, second;
    for (int round = 0; round < 5; round++) {
        int one = served_by(local_name(listener), &first), two = served_by(local_name(listener), &second);
        CHECK((first == a && second == b) || (first == b && second == a));
        OK(close(one));
        OK(close(two));
    }
    OK(kill(a, SIGKILL));
    expect_exit(a, SIGKILL);
    served_by(local_name(listener), &first);
    EQUAL(first, b);
}

CASE(the_port_lasts_until_its_last_holder_closes, 0)
{
    int listener = new_listener();
    address a = local_name(listener);
    pid_t child = fork();
    if (!child) {
        sleep_ms(300);
        say(accept(listener, NULL, NULL), "from the child");
        exit(0);
    }
    OK(close(listener));
    int fd = new_socket();
    OK(connect_to(fd, a));
    hear(fd, "from the child");
    expect_exit(child, 0);
    OK(close(listener_at(a, 1)));
}

CASE(a_daemon_keeps_listening_after_its_parent_exits, 0)
{
    int news[2];
    address a = unused_port();
    pid_t starter, worker;
    OK(pipe(news));
    if (!(starter = fork())) {
        int listener = listener_at(a, 8);
        if (fork())
            exit(0);
        start_worker(listener, false);
        say(news[1], "!");
        pause();
    }
    expect_exit(starter, 0);
    EQUAL(read(news[0], &(char){0}, 1), 1);
    /* The master needs a moment to take the RDMA port over. */
    sleep_ms(scaled(1000));
    for (int i = 0; i < 3; i++)
        OK(close(served_by(a, &worker)));
}

CASE(workers_share_an_inherited_epoll_set, 0)
{
    int listener = new_listener(), set = epoll_create1(0);
    struct epoll_event event = {EPOLLIN, {.u64 = 42}};
    OK(epoll_ctl(set, EPOLL_CTL_ADD, listener, &event));
    if (!fork()) {
        /* The request comes first, and the master must leave it for the worker. */
        sleep_ms(300);
        EQUAL(epoll_wait(set, &event, 1, -1), 1);
        EQUAL(event.data.u64, 42);
        say(accept(listener, NULL, NULL), "seen");
        exit(0);
    }
    hear(dial(listener), "seen");
}

CASE(a_childs_close_and_exit_disturb_nothing, 0)
{
    int listener = new_listener(), client = dial(listener), server = accept(listener, NULL, NULL);
    for (int i = 0; i < 4; i++) {
        say(client, "before");
        pid_t child = fork();
        if (!child) {
            if (i % 2)
                CHECK(!close(client) && !close(listener));
            pair own = new_pair();
            say(own.client, "mine");
            hear(own.server, "mine");
            exit(0);
        }
        expect_exit(child, 0);
        say(client, "after");
        hear(server, "beforeafter");
    }
    say(dial(listener), "new");
    hear(accept(listener, NULL, NULL), "new");
}

/* A known difference: on TCP the child could use it. */
CASE(a_child_cannot_use_its_parents_connection, RDMA_ONLY)
{
    pair p = new_pair();
    int errors[2];
    char line[200] = "";
    OK(pipe(errors));
    pid_t child = fork();
    if (!child) {
        dup2(errors[1], 2);
        FAILS(write(p.client, "x", 1), ENOTCONN);
        FAILS(read(p.server, line, 1), ENOTCONN);
        CHECK(events_now(p.client) & POLLERR);
        exit(0);
    }
    expect_exit(child, 0);
#ifdef USE_RSOCKETS
    /* Without the preload, rsock cannot tell a redirection from a file that happened to get the number 2. */
    OK(close(errors[1]) || read(errors[0], line, 1));
#else
    CHECK(read(errors[0], line, sizeof line - 1) > 0 && strstr(line, "only in the process that opened it"));
#endif
    say(p.client, "fine");
    hear(p.server, "fine");
}

static void *chatter(void *unused)
{
    pair p = new_pair();
    for (int i = 0; i < 1000; i++) {
        say(p.client, "x");
        hear(p.server, "x");
    }
    return unused;
}

CASE(fork_while_other_threads_are_busy, 0)
{
    pthread_t threads[] = {spawn(chatter, 0), spawn(chatter, 0)};
    for (int i = 0; i < 15; i++) {
        pid_t child = fork();
        if (!child)
            _exit(close(new_listener()));
        expect_exit(child, 0);
    }
    join(threads[0]);
    join(threads[1]);
}

static void *first_listener(void *unused)
{
    OK(close(new_listener()));
    return unused;
}

/* Each round is a new process, whose first socket loads the libraries while another thread forks. */
CASE(fork_during_the_first_socket, NO_DATA)
{
    for (int round = 0; round < 20; round++) {
        pid_t fresh = fork();
        if (!fresh) {
            pthread_t thread = spawn(first_listener, 0);
            usleep(round * 100);
            pid_t child = fork();
            if (!child)
                _exit(close(new_listener()));
            expect_exit(child, 0);
            _exit(join(thread) != NULL);
        }
        expect_exit(fresh, 0);
    }
}

#ifndef USE_RSOCKETS
CASE(a_listener_survives_dropping_root, 0)
{
    int listener = new_listener();
    if (!geteuid())
        CHECK(!setgroups(0, NULL) && !setgid(65534) && !setuid(65534));
    say(dial(listener), "unprivileged");
    hear(accept(listener, NULL, NULL), "unprivileged");
}
#endif
