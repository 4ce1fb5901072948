#include "network.h"

#include "program.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <sched.h>

/* The kernel's numbers for TCP states. <netinet/tcp.h> has them too, but its tcp_info lacks the counters. */
enum { ESTABLISHED = 1, FIN_WAIT1 = 4, FIN_WAIT2 = 5, CLOSE_WAIT = 8 };

static int diagnostics;

static void write_file(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY);
    if (fd < 0 || write(fd, text, strlen(text)) < 0)
        error(2, errno, "%s", path);
    close(fd);
}

static void become_root_of_user_namespace(void)
{
    char users[32], groups[32];
    snprintf(users, sizeof users, "0 %d 1", geteuid());
    snprintf(groups, sizeof groups, "0 %d 1", getegid());
    REQUIRE(!unshare(CLONE_NEWUSER | CLONE_NEWNET));
    write_file("/proc/self/setgroups", "deny");
    write_file("/proc/self/uid_map", users);
    write_file("/proc/self/gid_map", groups);
}

void enter_network(void)
{
    if (unshare(CLONE_NEWNET))
        become_root_of_user_namespace();
    /* With wide initial windows, and no delayed ACK or pacing, no result depends on a timer of TCP's. */
    write_file("/proc/sys/net/ipv4/tcp_congestion_control", "reno");
    write_file("/proc/sys/net/ipv4/tcp_autocorking", "0");
    REQUIRE(!system("PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && ip route replace local 127.0.0.1 dev lo "
                    "table local quickack 1 initcwnd 200 initrwnd 200"));
    REQUIRE((diagnostics = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG)) >= 0);
}

void choose_buffers(bool are_small)
{
    write_file("/proc/sys/net/ipv4/tcp_wmem", are_small ? "4096 16384 4194304" : "4096 8388608 8388608");
    write_file("/proc/sys/net/ipv4/tcp_rmem", are_small ? "4096 131072 2097152" : "4096 16777216 16777216");
}

kernel_socket inspect_socket(int port, int peer_port)
{
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {
        {.nlmsg_len = sizeof request, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST},
        {.sdiag_family = AF_INET, .sdiag_protocol = IPPROTO_TCP, .idiag_ext = 1 << (INET_DIAG_INFO - 1), .idiag_states = ~0u,
         .id = {htons(port), htons(peer_port), {htonl(INADDR_LOOPBACK)}, {htonl(INADDR_LOOPBACK)}, 0,
                {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}},
    };
    union {
        struct nlmsghdr header;
        char bytes[4096];
    } reply;
    REQUIRE(send(diagnostics, &request, sizeof request, 0) > 0 && recv(diagnostics, &reply, sizeof reply, 0) > 0);
    if (reply.header.nlmsg_type == NLMSG_ERROR) {
        errno = -((struct nlmsgerr *)NLMSG_DATA(&reply.header))->error;
        REQUIRE(errno == ENOENT);
        return (kernel_socket){.ending = CLOSED};
    }

    struct inet_diag_msg *found = NLMSG_DATA(&reply.header);
    struct tcp_info info = {0};
    int left = reply.header.nlmsg_len - NLMSG_LENGTH(sizeof *found), state = found->idiag_state;
    for (struct rtattr *attribute = (struct rtattr *)(found + 1); RTA_OK(attribute, left); attribute = RTA_NEXT(attribute, left))
        if (attribute->rta_type == INET_DIAG_INFO)
            memcpy(&info, RTA_DATA(attribute), MIN(RTA_PAYLOAD(attribute), sizeof info));
    bool is_open = state == ESTABLISHED || state == FIN_WAIT1 || state == FIN_WAIT2;
    return (kernel_socket){is_open ? OPEN : state == CLOSE_WAIT ? GOT_FIN : CLOSED, found->idiag_wqueue > 0,
                           info.tcpi_data_segs_in, info.tcpi_data_segs_out, info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes};
}
