/*
 * Usage: route-dump ADDRESS PORT
 *
 * Prints RDMA_ROUTE in hex for both ends of one connection. The ports are fixed, since the flow label
 * comes from them, so the output is the same for any implementation that is right.
 */
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <rdma/rsocket.h>

static void check(int failed, const char *what)
{
    if (failed) {
        perror(what);
        exit(1);
    }
}

static int bound(const struct addrinfo *at)
{
    int fd = rsocket(at->ai_family, SOCK_STREAM, 0), on = 1;
    check(rsetsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) || rbind(fd, at->ai_addr, at->ai_addrlen), "rbind");
    return fd;
}

static void dump(const char *side, int fd)
{
    unsigned char route[200];
    socklen_t len = sizeof route;
    check(rgetsockopt(fd, SOL_RDMA, RDMA_ROUTE, route, &len) || !len, "RDMA_ROUTE");
    printf("%s ", side);
    for (socklen_t i = 0; i < len; i++)
        printf("%02x", route[i]);
    printf("\n");
    fflush(stdout);
}

int main(int argc, char **argv)
{
    struct addrinfo *server, *client;
    char port[16], byte;
    int ready[2], status;
    check(argc != 3 || pipe(ready), "usage");
    snprintf(port, sizeof port, "%d", atoi(argv[2]) + 1);
    check(getaddrinfo(argv[1], argv[2], NULL, &server) || getaddrinfo(argv[1], port, NULL, &client), "address");
    if (!fork()) {
        check(read(ready[0], &byte, 1) != 1, "pipe");
        int fd = bound(client);
        check(rconnect(fd, server->ai_addr, server->ai_addrlen), "rconnect");
        dump("connecting", fd);
        check(rsend(fd, "x", 1, 0) != 1, "rsend");
        return rclose(fd);
    }
    int listener = bound(server);
    check(rlisten(listener, 1) || write(ready[1], "x", 1) != 1, "rlisten");
    int fd = raccept(listener, NULL, NULL);
    check(rrecv(fd, &byte, 1, 0) != 1, "rrecv");
    dump("accepted", fd);
    return wait(&status) < 0 || status;
}
