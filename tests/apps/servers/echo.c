/* Echoes one connection: with read and write, or through an io_uring if built with -DURING.
 * With no port to listen on, the connection is its standard input. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef URING
#include <liburing.h>

static struct io_uring ring;

static ssize_t through_ring(int operation, int fd, void *buffer, size_t len)
{
    struct io_uring_cqe *done;
    io_uring_prep_rw(operation, io_uring_get_sqe(&ring), fd, buffer, len, 0);
    if (io_uring_submit(&ring) != 1 || io_uring_wait_cqe(&ring, &done))
        return -1;
    ssize_t result = done->res;
    io_uring_cqe_seen(&ring, done);
    return result;
}

/* Writes still go through the C library, which is the harder case. */
#define read(...) through_ring(IORING_OP_RECV, __VA_ARGS__)
#endif

int main(int argc, char **argv)
{
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[argc - 1])), {htonl(INADDR_LOOPBACK)}, {0}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    char *buffer = malloc(65536);
#ifdef URING
    if (io_uring_queue_init(4, &ring, 0))
        return 3;
#endif
    if (argc > 1 && (bind(listener, (void *)&address, sizeof address) || listen(listener, 1)))
        return 2;
    ssize_t len;
    for (int fd = argc > 1 ? accept(listener, NULL, NULL) : 0; (len = read(fd, buffer, 65536)) > 0;)
        if (write(fd, buffer, len) != len)
            return 1;
    return len != 0;
}
