/* riomap, riounmap and riowrite. */
#include "harness.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

enum { SIZE = 1 << 20 };
static char target[SIZE], source[SIZE];

/* The client may write to two of the server's regions. */
static pair mapping_pair(void)
{
    int listener = new_listener(), client = new_socket();
    set_int(client, SOL_RDMA, RDMA_IOMAPSIZE, 2);
    FAILS(riomap(client, source, 1, PROT_NONE, 0, 0), EINVAL);
    OK(connect_to(client, local_name(listener)));
    for (size_t i = 0; i < SIZE; i++)
        source[i] = i % 251;
    return (pair){client, accept(listener, NULL, NULL)};
}

static void tell(int from, int to)
{
    say(from, "now");
    hear(to, "now");
}

CASE(placed_bytes_are_there_before_later_data, RDMA_ONLY)
{
    pair p = mapping_pair();
    EQUAL(riomap(p.server, target, SIZE, PROT_WRITE, 0, 1000), 1000);
    tell(p.server, p.client);
    for (int is_registered = 0; is_registered < 2; is_registered++) {
        EQUAL(riowrite(p.client, source, 0, 1000, 0), 0);
        EQUAL(riowrite(p.client, source, 10, 1000, 0), 10);
        EQUAL(riowrite(p.client, source + 10, SIZE - 10, 1010, 0), SIZE - 10);
        tell(p.client, p.server);
        OK(memcmp(source, target, SIZE));
        memset(target, 0, SIZE);
        EQUAL(riomap(p.client, source, SIZE, PROT_NONE, 0, -1), (long)source);
    }
    EQUAL(riowrite(p.client, source, 100, 1000 + SIZE - 7, 0), 7);
    FAILS(riowrite(p.client, source, 1, 999, 0), EINVAL);
    FAILS(riomap(p.server, target, 1, PROT_READ, 0, 0), EINVAL);
    FAILS(riomap(p.client, target, 1, PROT_WRITE, 0, 0), ENOMEM);
    FAILS(riounmap(p.server, target, 1), EINVAL);
}

/* A copy would have grown the send ring, which is pinned. */
CASE(a_write_from_registered_memory_is_not_copied, RDMA_ONLY)
{
    pair p = mapping_pair();
    CHECK(riomap(p.server, target, SIZE, PROT_WRITE, 0, 0) == 0 && riomap(p.client, source, SIZE, PROT_NONE, 0, 0) == 0);
    tell(p.server, p.client);
    long before = number_in("/proc/self/status", "VmPin: %ld");
    EQUAL(riowrite(p.client, source, SIZE, 0, MSG_DONTWAIT), SIZE);
    CHECK(!memcmp(source, target, SIZE) && number_in("/proc/self/status", "VmPin: %ld") == before);
    CHECK(!riounmap(p.client, source, SIZE) && riowrite(p.client, source, SIZE, 0, 0) == SIZE);
    CHECK(number_in("/proc/self/status", "VmPin: %ld") > before - SIZE / 1024 + 100);
}

static void *write_until_refused(void *fd)
{
    while ((ssize_t)riowrite(FD(fd), source, 20000, 0, 0) > 0)
        ;
    return (void *)(long)errno;
}

CASE(a_write_to_an_unmapped_region_is_only_an_error, RDMA_ONLY)
{
    pair p = mapping_pair();
    for (int round = 0; round < 10; round++) {
        OK(riomap(p.server, target, SIZE, PROT_WRITE, 0, 0));
        tell(p.server, p.client);
        pthread_t writer = spawn(write_until_refused, p.client);
        sleep_ms(round * 2);
        OK(riounmap(p.server, target, SIZE));
        target[1] = 'x';
        EQUAL(join(writer), EINVAL);
        tell(p.client, p.server);
        EQUAL(target[1], 'x');
    }
}

CASE(mappings_cost_no_credit, RDMA_ONLY)
{
    pair p = mapping_pair();
    for (int round = 0; round < 400; round++)
        CHECK(riomap(p.server, target, 8, PROT_WRITE, 0, round) == round && !riounmap(p.server, target, 8));
    tell(p.server, p.client), tell(p.client, p.server);
}

/* libibverbs then cannot ask whether the kernel copies pinned pages at a fork. */
static void deny_netlink(void)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AF_NETLINK, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EAFNOSUPPORT),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
}

CASE(a_child_keeps_the_pages_of_a_mapped_buffer, RDMA_ONLY)
{
    deny_netlink();
    pair p = mapping_pair();
    volatile char *buffer = target + SIZE / 2;
    buffer[100] = 7;
    EQUAL(riomap(p.server, (char *)buffer, 100, PROT_WRITE, 0, 0), 0);
    pid_t child = fork();
    if (!child)
        _exit(buffer[100] != 7);
    expect_exit(child, 0);
    tell(p.server, p.client);
    EQUAL(riowrite(p.client, "new", 3, 0, 0), 3);
    tell(p.client, p.server);
    EQUAL(buffer[2], 'w');
}

CASE(a_kernel_that_would_lose_the_queues_at_a_fork_is_refused, RDMA_ONLY | NO_DATA)
{
    deny_netlink();
    OK(personality(UNAME26));
    int listener = new_listener();
    FAILS(connect_to(new_socket(), local_name(listener)), EOPNOTSUPP);
}
