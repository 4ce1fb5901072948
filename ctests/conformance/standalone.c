/* rsock.h without rdma-core's headers, on a host with no RDMA device: rsocket fails, and the rest works. */
#include <errno.h>
#include <rsock.h>
#include <unistd.h>

int main(void)
{
    int ends[2], set = repoll_create(0);
    struct epoll_event event = {.events = EPOLLIN};
    if (rsocket(AF_INET, SOCK_STREAM, 0) != -1 || errno != ENODEV)
        return 1;
    if (pipe(ends) || repoll_ctl(set, EPOLL_CTL_ADD, ends[0], &event) || rwrite(ends[1], "x", 1) != 1)
        return 2;
    return repoll_wait(set, &event, 1, -1) == 1 && !rclose(set) ? 0 : 3;
}
