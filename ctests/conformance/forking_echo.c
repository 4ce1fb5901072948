/*
 * An echo server with a child for each client, and its client. It makes only calls that stock's preload hooks.
 *
 *   forking-echo server|client ADDRESS PORT
 */
#include <arpa/inet.h>
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void serve(const struct sockaddr_in *address)
{
    int listener = socket(AF_INET, SOCK_STREAM, 0), line;
    assert(!bind(listener, (const void *)address, sizeof *address) && !listen(listener, 4));
    for (int peer; (peer = accept(listener, NULL, NULL)) >= 0; close(peer)) {
        if (fork()) {
            wait(NULL);
            continue;
        }
        while (read(peer, &line, sizeof line) == sizeof line)
            assert(write(peer, &line, sizeof line) == sizeof line);
        exit(close(peer));
    }
}

static void call(const struct sockaddr_in *address)
{
    int peer = socket(AF_INET, SOCK_STREAM, 0), echo;
    assert(!connect(peer, (const void *)address, sizeof *address));
    for (int line = 1; line <= 30; line++)
        assert(write(peer, &line, sizeof line) == sizeof line && read(peer, &echo, sizeof echo) == sizeof echo && echo == line);
    close(peer);
}

int main(int argc, char **argv)
{
    assert(argc == 4);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[3])), .sin_addr = {inet_addr(argv[2])}};
    for (int turn = 0; turn < 2; turn++)
        (strcmp(argv[1], "server") ? call : serve)(&address);
}
