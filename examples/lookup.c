/*
 * Prints the IP addresses behind a GID, once the kernel knows of them.
 *
 *   cc lookup.c $(pkg-config --cflags --libs rsock) -o lookup && ./lookup fe80::5054:ff:fe00:2 SECONDS
 */
#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <rsock.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int failure;

static void print(int error, const struct sockaddr_storage *addresses, size_t count, void *done)
{
    char text[NI_MAXHOST];
    for (size_t i = 0; i < count; i++)
        if (!getnameinfo((const void *)&addresses[i], sizeof *addresses, text, sizeof text, NULL, 0, NI_NUMERICHOST))
            puts(text);
    failure = error;
    sem_post(done);
}

int main(int argc, char **argv)
{
    uint8_t gid[16];
    sem_t done;
    if (argc != 3 || inet_pton(AF_INET6, argv[1], gid) != 1)
        return fputs("usage: lookup GID SECONDS\n", stderr), 2;
    sem_init(&done, 0, 0);
    rsock_pending *lookup = rsock_lookup_async(gid, atoi(argv[2]) * 1000, print, &done);
    if (!lookup)
        return perror("rsock_lookup_async"), 1;
    sem_wait(&done);
    rsock_lookup_cancel(lookup);
    if (failure)
        fprintf(stderr, "%s: %s\n", argv[1], strerror(failure));
    return !!failure;
}
