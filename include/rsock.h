/*
 * rsock's C API: that of rdma-core's <rdma/rsocket.h>, with the repoll calls that its older releases
 * lack. It works with or without rdma-core's headers installed. Link with -lrsock.
 *
 * Each "r" function behaves as its namesake does on a Linux socket, but none raises SIGPIPE. Those that begin with
 * rsock_ are rsock's own. They return -1 or NULL with errno set, and take timeouts in milliseconds, with -1 for none.
 */
#ifndef RSOCK_H
#define RSOCK_H

#include <poll.h>
#include <stdint.h>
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
    RDMA_IOMAPSIZE = 3, /* int: regions that the peer may riomap */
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

off_t riomap(int fd, void *buffer, size_t len, int protection, int flags, off_t offset);
int riounmap(int fd, void *buffer, size_t len);
size_t riowrite(int fd, const void *buffer, size_t len, off_t offset, int flags);

#endif /* SOL_RDMA */

/*
 * As epoll_create1, epoll_ctl and epoll_wait, for rsockets and other descriptors alike. The kernel's poll and epoll find
 * a set readable while it has events, so any event loop can watch it. Close it with rclose.
 */
int repoll_create(int flags);
int repoll_ctl(int set, int operation, int fd, struct epoll_event *event);
int repoll_wait(int set, struct epoll_event *events, int count, int timeout);

/* A `protocol` for rsocket(): TCP, with shared memory or RDMA wherever the peer runs rsock too. It needs no device. */
#define RSOCK_AUTO 0x7273

/* An int option of SOL_RDMA, to be set before rbind and rconnect. */
#define RSOCK_PROTOCOL 0x100
enum { RSOCK_PROTOCOL_RSOCKET = 0, RSOCK_PROTOCOL_SDP = 1 };

/* An int option of SOL_RDMA that can only be read: the most bytes that the peer may have in flight over RDMA, or 0. */
#define RSOCK_WINDOW 0x101

/*
 * The connection manager, for your own queue pairs. A handle goes through these stages, and a call that its stage
 * does not have gives EINVAL:
 *
 *   listen -> next -> format -> send         or accept for the last two, or reject
 *   resolve -> connect -> establish          or reject
 */
typedef struct rsock_cm rsock_cm;
struct ibv_context;
struct ibv_qp;
struct ibv_qp_attr;

/* For `flags`: RDMA_PS_IB in place of RDMA_PS_TCP. */
#define RSOCK_CM_PS_IB 1

/* NULL stands for no private data, no reads, and retry counts of 7. */
struct rsock_cm_params {
    const void *private_data; /* up to 56 bytes in a request and 196 in a reply */
    size_t private_data_len;
    uint8_t responder_resources, initiator_depth, retry_count, rnr_retry_count, srq;
};

struct rsock_cm_info {
    struct sockaddr_storage local, peer;
    struct ibv_context *verbs; /* make the queue pair here */
    char device[64];
    unsigned char path[72]; /* a struct ibv_path_data */
    size_t path_len;        /* 0 on iWARP */
    unsigned char private_data[256]; /* of the peer's request, reply or reject, padded with zeros */
    size_t private_data_len;
    uint32_t qp_num; /* the peer's */
    uint8_t responder_resources, initiator_depth;
};

enum { RSOCK_CM_ESTABLISHED = 1, RSOCK_CM_REJECTED, RSOCK_CM_DISCONNECTED, RSOCK_CM_FAILED };

struct rsock_cm_event {
    int kind;
    int error; /* an errno, or 0 */
    unsigned char private_data[256];
    size_t private_data_len;
};

/* All callbacks run on one thread of rsock's. They may make any of these calls, rsock_cm_close included. */
typedef void rsock_cm_callback(rsock_cm *connection, const struct rsock_cm_event *event, void *context);

/* Requests beyond max_unanswered, or without an answer in `timeout`, are rejected. 0 gives 1,024 and 30 s. */
rsock_cm *rsock_cm_listen(const struct sockaddr *address, socklen_t len, int max_unanswered, int timeout, int flags);
/* Readable while a request waits. Do not read or close it. */
int rsock_cm_fd(rsock_cm *listener);
rsock_cm *rsock_cm_next(rsock_cm *listener, int timeout);
int rsock_cm_query(rsock_cm *handle, struct rsock_cm_info *info);
/* Once, for a request or a connection. */
int rsock_cm_on_event(rsock_cm *handle, rsock_cm_callback *callback, void *context);
/* Checks the reply, and sends nothing. After EINVAL the request is as it was. */
int rsock_cm_format(rsock_cm *request, const struct rsock_cm_params *reply);
/* What ibv_modify_qp needs to reach IBV_QPS_INIT, or after format or connect also IBV_QPS_RTR and IBV_QPS_RTS. */
int rsock_cm_qp_attr(rsock_cm *handle, int state, struct ibv_qp_attr *attributes, int *mask);
int rsock_cm_send(rsock_cm *request, uint32_t qp_num);
/* Formats, takes the queue pair to RTS, and sends. */
int rsock_cm_accept(rsock_cm *request, struct ibv_qp *qp, const struct rsock_cm_params *reply);
/* A request, or the reply to one of ours. It takes up to 148 bytes. */
int rsock_cm_reject(rsock_cm *handle, const void *private_data, size_t len);
/* `local` may be NULL. */
rsock_cm *rsock_cm_resolve(const struct sockaddr *local, const struct sockaddr *peer, socklen_t len, int timeout, int flags);
/* Waits for the reply. Then take the queue pair to INIT again, RTR and RTS. ECONNREFUSED for a reject. */
int rsock_cm_connect(rsock_cm *handle, uint32_t qp_num, const struct rsock_cm_params *request, int timeout);
int rsock_cm_establish(rsock_cm *handle);
/* The next event of a connection that has no callback. */
int rsock_cm_wait(rsock_cm *connection, struct rsock_cm_event *event, int timeout);
int rsock_cm_disconnect(rsock_cm *connection);
/* Frees any handle, which rejects or disconnects. Its callback does not run afterwards. */
int rsock_cm_close(rsock_cm *handle);

/*
 * The IP addresses of the port that has a GID, or of a connection's peer. The first two fill in up to `room` and
 * return how many there are. No record is ENODATA. A second lookup on a connection during the first is EAGAIN.
 */
typedef struct rsock_pending rsock_pending;
typedef void rsock_lookup_callback(int error, const struct sockaddr_storage *addresses, size_t count, void *context);

int rsock_lookup(const uint8_t gid[16], struct sockaddr_storage *addresses, size_t room, int timeout);
int rsock_lookup_peer(rsock_cm *handle, struct sockaddr_storage *addresses, size_t room, int timeout);
rsock_pending *rsock_lookup_async(const uint8_t gid[16], int timeout, rsock_lookup_callback *callback, void *context);
rsock_pending *rsock_lookup_peer_async(rsock_cm *handle, int timeout, rsock_lookup_callback *callback, void *context);
/* Frees it, and must be called once for each. 1 if the callback will never run, and 0 if it has run. */
int rsock_lookup_cancel(rsock_pending *lookup);

/* For `flags`: answer from the cache, or start the lookup and fail with ENODATA. */
#define RSOCK_RESOLVE_NODELAY 1

/*
 * The path to an IP address or a name, as the 72 bytes that RDMA_ROUTE takes. `source` may be NULL. With `daemon`
 * NULL the library answers; otherwise the ibacm daemon at that socket does, within 10 s.
 */
int rsock_resolve(const char *source, const char *destination, const char *daemon, int flags, void *path);

#ifdef __cplusplus
}
#endif

#endif /* RSOCK_H */
