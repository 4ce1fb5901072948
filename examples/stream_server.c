/*
 * An echo server with a thread for each client.
 *
 *   cc stream_server.c $(pkg-config --cflags --libs rsock) -pthread -o stream_server
 *   ./stream_server 192.0.2.1 7000                        over RDMA
 *   RSOCK_C_API=auto ./stream_server 127.0.0.1 7000       on any machine
 */
#include <netdb.h>
#include <pthread.h>
#include <rsock.h>
#include <stdio.h>

static void *echo(void *argument)
{
    int fd = (int)(intptr_t)argument;
    char buffer[65536];
    ssize_t len;
    while ((len = rrecv(fd, buffer, sizeof buffer, 0)) > 0 && rsend(fd, buffer, len, 0) == len)
        ;
    rclose(fd);
    return NULL;
}

int main(int argc, char **argv)
{
    struct addrinfo *at, wanted = {.ai_socktype = SOCK_STREAM};
    if (argc != 3 || getaddrinfo(argv[1], argv[2], &wanted, &at))
        return fputs("usage: stream_server ADDRESS PORT\n", stderr), 2;
    int listener = rsocket(at->ai_family, SOCK_STREAM, 0);
    if (listener < 0 || rsetsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        rbind(listener, at->ai_addr, at->ai_addrlen) || rlisten(listener, 128))
        return perror("cannot listen"), 1;
    for (int fd; (fd = raccept(listener, NULL, NULL)) >= 0;) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, echo, (void *)(intptr_t)fd))
            rclose(fd);
        else
            pthread_detach(thread);
    }
    return perror("cannot accept"), 1;
}
