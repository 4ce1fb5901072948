/* Situations in which socket shims are known to break. */
#include "harness.h"

static char byte;

CASE(a_peer_that_calls_underscore_exit_shows_at_once, 0)
{
    int listener = new_listener();
    if (!fork()) {
        int fd = dial(listener);
        hear(fd, "go");
        _exit(0);
    }
    int server = accept(listener, NULL, NULL);
    say(server, "go");
    CHECK(await(server, POLLIN) & POLLRDHUP);
    EQUAL(read(server, &byte, 1), 0);
}

CASE(an_accepted_socket_blocks_though_its_listener_does_not, 0)
{
    int listener = new_listener();
    set_nonblocking(listener);
    int client = dial(listener);
    await(listener, POLLIN);
    int server = accept(listener, NULL, NULL);
    EQUAL(fcntl(server, F_GETFL) & O_NONBLOCK, 0);
    say(client, "x");
    hear(server, "x");
}

CASE(the_heap_is_whole_in_a_child, 0)
{
    enum { COUNT = 50, SIZE = 100 };
    char *blocks[COUNT];
    for (int i = 0; i < COUNT; i++) {
        memset(blocks[i] = malloc(SIZE), i, SIZE);
        say(new_pair().client, "x");
    }
    pid_t child = fork();
    for (int i = 0; i < COUNT * SIZE; i++)
        EQUAL(blocks[i / SIZE][i % SIZE], i / SIZE);
    if (!child)
        _exit(0);
    expect_exit(child, 0);
}

CASE(a_forking_server_serves_four_bulk_clients, ANCHORED)
{
    int listener = new_listener();
    for (int i = 0; i < 4; i++) {
        if (!fork()) {
            int fd = dial(listener);
            send_pattern(fd, i, 2000000);
            hear(fd, "all");
            exit(0);
        }
        int server = accept(listener, NULL, NULL);
        if (!fork()) {
            expect_pattern(server, i, 2000000);
            say(server, "all");
            exit(0);
        }
        OK(close(server));
    }
    for (int status, i = 0; i < 8; i++)
        CHECK(wait(&status) > 0 && !status);
}

static void *send_numbers(void *fd)
{
    for (int i = 0; i < 300; i++)
        send_pattern(FD(fd), i * 10, 10);
    return NULL;
}

CASE(spinning_on_recv_beside_a_sender_gives_data_or_eagain, 0)
{
    pair p = new_pair();
    pattern sent = pattern_sent_by(p.server);
    pthread_t senders[] = {spawn(send_numbers, p.client), spawn(send_numbers, p.server)};
    for (int got = 0; got < 3000;)
        if (recv(p.client, &byte, 1, MSG_DONTWAIT) == 1) {
            check_pattern(sent, got++, &byte, 1);
        } else {
            EQUAL(errno, EAGAIN);
            sched_yield();
        }
    expect_pattern(p.server, 0, 3000);
    join(senders[0]), join(senders[1]);
}

static void *wait_for_two(void *set)
{
    struct epoll_event event;
    for (int seen = 0; seen != 3; seen |= event.data.u32)
        EQUAL(epoll_wait(FD(set), &event, 1, PATIENCE_MS), 1);
    return NULL;
}

CASE(listeners_added_under_a_waiter_are_reported, NO_DATA)
{
    int set = epoll_create1(0);
    pthread_t waiter = spawn(wait_for_two, set);
    await_asleep(waiter);
    for (unsigned bit = 1; bit <= 2; bit++) {
        int listener = new_socket();
        set_int(listener, SOL_SOCKET, SO_REUSEPORT, 1);
        OK(bind(listener, &host.any, size_of(&host)) || listen(listener, 1));
        OK(epoll_ctl(set, EPOLL_CTL_ADD, listener, &(struct epoll_event){EPOLLIN | EPOLLET, {.u32 = bit}}));
        dial(listener);
    }
    join(waiter);
}

static pthread_barrier_t barrier;

static void *first_connection(void *unused)
{
    pthread_barrier_wait(&barrier);
    pair p = new_pair();
    say(p.client, "x");
    hear(p.server, "x");
    return unused;
}

CASE(sixteen_threads_make_their_first_socket_at_once, 0)
{
    pthread_t threads[16];
    OK(pthread_barrier_init(&barrier, NULL, 16));
    for (int i = 0; i < 16; i++)
        threads[i] = spawn(first_connection, 0);
    for (int i = 0; i < 16; i++)
        join(threads[i]);
}

CASE(epoll_sets_leak_nothing_and_numbers_are_the_lowest, 0)
{
    pair p = new_pair();
    int before = count_descriptors();
    long memory = 0;
    for (int i = 0; i < 10000; i++) {
        int set = epoll_create1(0);
        OK(epoll_ctl(set, EPOLL_CTL_ADD, p.server, &(struct epoll_event){EPOLLIN, {0}}) || close(set));
        memory = i == 1000 ? number_in("/proc/self/status", "RssAnon: %ld") : memory;
    }
    CHECK(count_descriptors() <= before && number_in("/proc/self/status", "RssAnon: %ld") < memory + 200);
    int lowest = dup(2);
    OK(close(lowest));
    EQUAL(new_socket(), lowest);
}

CASE(nothing_is_left_open_across_exec, 0)
{
    int before = count_descriptors();
    char command[100];
    pair p = new_pair();
    say(p.client, "x");
    hear(p.server, "x");
    /* The two sockets come on top; ls has a folder open as the count had, and shows no "." or "..". */
    snprintf(command, sizeof command, "test $(ls /proc/self/fd | wc -l) = %d", before);
    execl("/bin/sh", "sh", "-c", command, NULL);
}
