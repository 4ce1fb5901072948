/* A preload that gives a program the kernel's SMC sockets where it asks for TCP over IPv4. */
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* SMC's protocol number for IPv4, which the kernel does not export. */
enum { SMC_OVER_IPV4 = 0 };

int socket(int family, int type, int protocol)
{
    int kind = type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (family == AF_INET && kind == SOCK_STREAM && (!protocol || protocol == IPPROTO_TCP))
        return syscall(SYS_socket, AF_SMC, type, SMC_OVER_IPV4);
    return syscall(SYS_socket, family, type, protocol);
}
