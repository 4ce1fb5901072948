/*
 * Direct placement: the client writes a text straight into the server's memory, and the server prints it.
 *
 *   cc riomap.c $(pkg-config --cflags --libs rsock) -o riomap
 *   ./riomap 192.0.2.1 7000 &
 *   ./riomap 192.0.2.1 7000 'some text'
 */
#include <netdb.h>
#include <rsock.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

static int serve(int listener, const struct addrinfo *at)
{
    static char region[4096];
    char signal;
    if (rbind(listener, at->ai_addr, at->ai_addrlen) || rlisten(listener, 1))
        return -1;
    int fd = raccept(listener, NULL, NULL);
    /* Each end sends one byte, which arrives after its mapping or its writes. */
    if (riomap(fd, region, sizeof region, PROT_WRITE, 0, 0) < 0 || rsend(fd, "m", 1, 0) != 1 ||
        rrecv(fd, &signal, 1, 0) != 1 || riounmap(fd, region, sizeof region))
        return -1;
    printf("%.*s\n", (int)sizeof region, region);
    return rclose(fd);
}

static int place(int fd, const struct addrinfo *at, const char *text)
{
    char signal;
    /* The writer says how many regions the other end may map. */
    if (rsetsockopt(fd, SOL_RDMA, RDMA_IOMAPSIZE, &(int){1}, sizeof(int)) || rconnect(fd, at->ai_addr, at->ai_addrlen) ||
        rrecv(fd, &signal, 1, 0) != 1 || riowrite(fd, text, strlen(text), 0, 0) != strlen(text) || rsend(fd, "w", 1, 0) != 1)
        return -1;
    return rclose(fd);
}

int main(int argc, char **argv)
{
    struct addrinfo *at, wanted = {.ai_socktype = SOCK_STREAM};
    if (argc < 3 || getaddrinfo(argv[1], argv[2], &wanted, &at))
        return fputs("usage: riomap ADDRESS PORT [TEXT]\n", stderr), 2;
    int fd = rsocket(at->ai_family, SOCK_STREAM, 0);
    if (fd < 0 || (argc == 3 ? serve(fd, at) : place(fd, at, argv[3])))
        return perror("riomap"), 1;
    return 0;
}
