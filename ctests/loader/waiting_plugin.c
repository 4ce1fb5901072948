/* A plug-in whose constructor, which runs under the loader's lock, waits for a thread that uses sockets. */
#include "busy.h"
#include <poll.h>
#include <pthread.h>

static void *echo_in_thread(void *listener)
{
    echo_to_the_end(accept(*(int *)listener, NULL, NULL));
    return NULL;
}

static void *use_sockets(void *unused)
{
    struct sockaddr_in address;
    pthread_t server;
    int listener = listen_anywhere(&address), fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(poll(NULL, 0, 0) == 0 && !pthread_create(&server, NULL, echo_in_thread, &listener));
    CHECK(!connect(fd, (void *)&address, sizeof address));
    warm_up(fd);
    CHECK(!close(fd) && !pthread_join(server, NULL));
    return unused;
}

__attribute__((constructor)) static void on_load(void)
{
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, use_sockets, NULL) && !pthread_join(thread, NULL));
}
