/* A correct program, to be run under sanitizers, valgrind and libfaketime. */
#include "busy.h"
#include <poll.h>
#include <pthread.h>

#ifdef OWN_ASAN_DEFAULTS
const char *__asan_default_options(void)
{
    return "detect_stack_use_after_return=1";
}
#endif

static void waits_end(void)
{
    int fd = busy_connection();
    char byte;
    CHECK(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 20) == 0);
    CHECK(!setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_usec = 20000}, sizeof(struct timeval)));
    CHECK(read(fd, &byte, 1) == -1 && errno == EAGAIN);
    int status;
    CHECK(!close(fd) && wait(&status) > 0 && status == 0);
}

/* Only the socket orders the two threads' uses of this. */
static long turns;

static void *take_turns(void *listener)
{
    int fd = accept(*(int *)listener, NULL, NULL);
    char byte;
    while (read(fd, &byte, 1) == 1) {
        turns++;
        CHECK(write(fd, &byte, 1) == 1);
    }
    return NULL;
}

static void threads_take_turns(void)
{
    struct sockaddr_in address;
    pthread_t thread;
    int listener = listen_anywhere(&address), fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!pthread_create(&thread, NULL, take_turns, &listener) && !connect(fd, (void *)&address, sizeof address));
    for (long round = 0; round < 2000; round++)
        CHECK(turns++ == 2 * round && echoes(fd));
    CHECK(!close(fd) && !pthread_join(thread, NULL));
}

int main(int count, char **arguments)
{
    static const struct named_case cases[] = {{"waits_end", waits_end}, {"threads_take_turns", threads_take_turns}};
    return count != 2 || run_case(cases, COUNT(cases), arguments[1]);
}
