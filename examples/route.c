/*
 * Asks for the path to an IPv4 address, connects an rsocket over that path, and sends a line.
 *
 *   cc route.c $(pkg-config --cflags --libs rsock) -o route && ./route ADDRESS PORT [DAEMON_SOCKET]
 */
#include <arpa/inet.h>
#include <rsock.h>
#include <stdio.h>
#include <stdlib.h>

enum { TRAFFIC_CLASS = 56, MTU = 62 }; /* in a struct ibv_path_data */

int main(int argc, char **argv)
{
    struct sockaddr_in peer = {.sin_family = AF_INET};
    unsigned char path[72];
    socklen_t len = sizeof path;
    if (argc < 3 || !inet_aton(argv[1], &peer.sin_addr))
        return fputs("usage: route ADDRESS PORT [DAEMON_SOCKET]\n", stderr), 2;
    peer.sin_port = htons(atoi(argv[2]));
    if (rsock_resolve(NULL, argv[1], argv[3], 0, path))
        return perror("rsock_resolve"), 1;

    int fd = rsocket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0 || rsetsockopt(fd, SOL_RDMA, RDMA_ROUTE, path, len) || rconnect(fd, (void *)&peer, sizeof peer))
        return perror("connect"), 1;
    if (rgetsockopt(fd, SOL_RDMA, RDMA_ROUTE, path, &len) || rwrite(fd, "routed\n", 7) != 7)
        return perror("write"), 1;
    printf("connected with traffic class %d and MTU %d\n", path[TRAFFIC_CLASS], 128 << (path[MTU] & 7));
    return rclose(fd);
}
