/* Linked with stock. Prints whether raccept passes on its listener's O_NONBLOCK, which differs between releases. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <rdma/rsocket.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    struct sockaddr_in at = {.sin_family = AF_INET};
    socklen_t len = sizeof at;
    int listener = rsocket(AF_INET, SOCK_STREAM, 0), client = rsocket(AF_INET, SOCK_STREAM, 0);
    if (argc != 2 || !inet_aton(argv[1], &at.sin_addr) || rfcntl(listener, F_SETFL, O_NONBLOCK) ||
        rbind(listener, (void *)&at, len) || rlisten(listener, 1) || rgetsockname(listener, (void *)&at, &len) ||
        rconnect(client, (void *)&at, len) || rpoll(&(struct pollfd){listener, POLLIN, 0}, 1, 60000) != 1)
        return perror("stock-accept"), 1;
    int flags = rfcntl(raccept(listener, NULL, NULL), F_GETFL);
    puts(flags < 0 ? "error" : flags & O_NONBLOCK ? "non-blocking" : "blocking");
    return 0;
}
