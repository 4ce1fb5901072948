/* A firewall must see a connection whose bytes take a lane. These cases need nftables and a namespace of their own. */
#include "harness.h"

#include <sched.h>

static void enter_namespace(void)
{
    OK(unshare(CLONE_NEWNET));
    OK(system("PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && nft add table inet t && "
              "nft add chain inet t in '{ type filter hook input priority 0; }'"));
}

/* A socket that no command inherits, and whose peer echoes. */
static int echoing_socket(void)
{
    pid_t child;
    int fd = pair_with_child(echo, &child);
    OK(fcntl(fd, F_SETFD, FD_CLOEXEC));
    return fd;
}

static long segments_received(void)
{
    return number_in("/proc/net/snmp", "Tcp: %*d %*d %*d %*d %*d %*d %*d %*d %*d %ld");
}

CASE(a_busy_connection_is_never_silent_for_long, ANCHORED | SHM_AS_ROOT)
{
    enter_namespace();
    int fd = echoing_socket();
    set_int(fd, IPPROTO_TCP, TCP_KEEPIDLE, 1234);
    sleep_ms(300);
    for (int probe = 0; probe < 2; probe++) {
        long before = segments_received();
        for (double end = now_ms() + scaled(10000); segments_received() == before; sleep_ms(10))
            CHECK((echoes_on_lane(fd) || !on_lane) && now_ms() < end);
    }
    EQUAL(get_int(fd, IPPROTO_TCP, TCP_KEEPIDLE), 1234);
    OK(get_int(fd, SOL_SOCKET, SO_KEEPALIVE));
}

/* Plays ping-pong until the rule takes effect, and returns the error of the read that then fails. */
static int error_under_rule(const char *verdict)
{
    char command[200], byte = '.';
    enter_namespace();
    int fd = echoing_socket();
    snprintf(command, sizeof command, "PATH=$PATH:/usr/sbin:/sbin; nft add rule inet t in tcp dport %d %s",
             port_of((address[]){peer_name(fd)}), verdict);
    OK(system(command));
    set_timeout(fd, SO_RCVTIMEO, scaled(2000));
    for (double end = now_ms() + scaled(15000); send(fd, &byte, 1, MSG_NOSIGNAL) == 1 && read(fd, &byte, 1) == 1; sleep_ms(10))
        CHECK(now_ms() < end);
    return errno;
}

CASE(a_new_drop_rule_stalls_a_busy_connection, ANCHORED | SHM_AS_ROOT)
{
    EQUAL(error_under_rule("drop"), EAGAIN);
}

CASE(a_new_reject_rule_resets_a_busy_connection, ANCHORED | SHM_AS_ROOT)
{
    EQUAL(error_under_rule("reject with tcp reset"), ECONNRESET);
}
