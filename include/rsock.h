/*
 * rsock's C API: that of rdma-core's <rdma/rsocket.h>, with the repoll calls that its older releases
 * lack. It works with or without rdma-core's headers installed. Link with -lrsock.
 *
 * Each function behaves as its namesake without the "r" does on a Linux TCP socket.
 */
#ifndef RSOCK_H
#define RSOCK_H

#include <poll.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <sys/uio.h>

#if defined(__has_include) && !defined(RSOCK_STANDALONE)
#if __has_include(<rdma/rsocket.h>)
#include <rdma/rsocket.h>
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

#ifndef SOL_RDMA

#define SOL_RDMA 0x10000
enum {
    RDMA_SQSIZE = 0,    /* int: most work requests in flight */
    RDMA_RQSIZE = 1,    /* int: most messages that the peer may have in flight */
    RDMA_INLINE = 2,    /* int: largest write that travels inside its work request */
    RDMA_IOMAPSIZE = 3, /* int: stored, with no effect */
    RDMA_ROUTE = 4      /* struct ibv_path_data[], 72 bytes each */
};

int rsocket(int domain, int type, int protocol);
int rbind(int fd, const struct sockaddr *address, socklen_t len);
int rlisten(int fd, int backlog);
int raccept(int fd, struct sockaddr *address, socklen_t *len);
int rconnect(int fd, const struct sockaddr *address, socklen_t len);
int rshutdown(int fd, int how);
int rclose(int fd);

ssize_t rread(int fd, void *buffer, size_t len);
ssize_t rreadv(int fd, const struct iovec *vectors, int count);
ssize_t rrecv(int fd, void *buffer, size_t len, int flags);
ssize_t rrecvfrom(int fd, void *buffer, size_t len, int flags, struct sockaddr *from, socklen_t *from_len);
ssize_t rrecvmsg(int fd, struct msghdr *message, int flags);

ssize_t rwrite(int fd, const void *buffer, size_t len);
ssize_t rwritev(int fd, const struct iovec *vectors, int count);
ssize_t rsend(int fd, const void *buffer, size_t len, int flags);
ssize_t rsendto(int fd, const void *buffer, size_t len, int flags, const struct sockaddr *to, socklen_t to_len);
ssize_t rsendmsg(int fd, const struct msghdr *message, int flags);

int rpoll(struct pollfd *fds, nfds_t count, int timeout);
int rselect(int count, fd_set *readable, fd_set *writable, fd_set *exceptional, struct timeval *timeout);

int rgetsockname(int fd, struct sockaddr *address, socklen_t *len);
int rgetpeername(int fd, struct sockaddr *address, socklen_t *len);
int rgetsockopt(int fd, int level, int name, void *value, socklen_t *len);
int rsetsockopt(int fd, int level, int name, const void *value, socklen_t len);
int rfcntl(int fd, int command, ...);

/* These three fail with ENOTSUP. */
off_t riomap(int fd, void *buffer, size_t len, int protection, int flags, off_t offset);
int riounmap(int fd, void *buffer, size_t len);
size_t riowrite(int fd, const void *buffer, size_t len, off_t offset, int flags);

#endif /* SOL_RDMA */

/* As epoll_create1, epoll_ctl and epoll_wait, for rsockets and other descriptors alike. Close with rclose. */
int repoll_create(int flags);
int repoll_ctl(int set, int operation, int fd, struct epoll_event *event);
int repoll_wait(int set, struct epoll_event *events, int count, int timeout);

#ifdef __cplusplus
}
#endif

#endif /* RSOCK_H */
