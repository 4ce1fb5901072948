/*
 * An echo server in a libevent loop. The rsockets are in a repoll set, and libevent watches that one descriptor.
 *
 *   cc repoll_libevent.c $(pkg-config --cflags --libs rsock libevent) -o repoll_libevent
 *   ./repoll_libevent 192.0.2.1 7000
 */
#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <netdb.h>
#include <rsock.h>
#include <stdio.h>
#include <stdlib.h>

struct client {
    int fd;
    /* The bytes from `sent` to `len` have yet to go back. */
    ssize_t sent, len;
    char buffer[65536];
};

static int listener;

static void admit(int set)
{
    int fd = raccept(listener, NULL, NULL);
    struct client *client = fd < 0 ? NULL : calloc(1, sizeof *client);
    if (client && !rfcntl(fd, F_SETFL, O_NONBLOCK) &&
        !repoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.ptr = client}})) {
        client->fd = fd;
    } else if (fd >= 0) {
        free(client);
        rclose(fd);
    }
}

/* Reads only once the last bytes have gone back, so that a slow client holds up nobody else. */
static void serve(int set, struct client *client)
{
    int was_writing = client->sent < client->len;
    ssize_t done = 1;
    if (!was_writing && (done = rrecv(client->fd, client->buffer, sizeof client->buffer, 0)) > 0)
        client->sent = 0, client->len = done;
    if (done > 0 && (done = rsend(client->fd, client->buffer + client->sent, client->len - client->sent, 0)) > 0)
        client->sent += done;
    if (done == 0 || (done < 0 && errno != EAGAIN)) {
        rclose(client->fd);
        free(client);
    } else if (was_writing != (client->sent < client->len)) {
        repoll_ctl(set, EPOLL_CTL_MOD, client->fd, &(struct epoll_event){was_writing ? EPOLLIN : EPOLLOUT, {.ptr = client}});
    }
}

static void on_set_readable(evutil_socket_t set, short what, void *unused)
{
    (void)what, (void)unused;
    struct epoll_event events[64];
    int count = repoll_wait(set, events, 64, 0);
    for (int index = 0; index < count; index++)
        if (events[index].data.ptr)
            serve(set, events[index].data.ptr);
        else
            admit(set);
}

int main(int argc, char **argv)
{
    struct addrinfo *at, wanted = {.ai_socktype = SOCK_STREAM};
    if (argc != 3 || getaddrinfo(argv[1], argv[2], &wanted, &at))
        return fputs("usage: repoll_libevent ADDRESS PORT\n", stderr), 2;
    int set = repoll_create(EPOLL_CLOEXEC);
    listener = rsocket(at->ai_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (listener < 0 || rsetsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        rbind(listener, at->ai_addr, at->ai_addrlen) || rlisten(listener, 128) ||
        repoll_ctl(set, EPOLL_CTL_ADD, listener, &(struct epoll_event){EPOLLIN, {.ptr = NULL}}))
        return perror("cannot listen"), 1;
    struct event_base *loop = event_base_new();
    event_add(event_new(loop, set, EV_READ | EV_PERSIST, on_set_readable, NULL), NULL);
    return event_base_dispatch(loop) != 0;
}
