/*
 * A preload that counts, over a process and its children, what does not depend on the device's speed: work
 * requests, completions, copied bytes and allocations. It works on any library that uses libibverbs.
 */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>

enum { REQUESTS, COMPLETIONS, COPIED, ALLOCATIONS, KINDS };
/* Shorter copies move structures, not messages. */
enum { LEAST_COPY = 1024 };

static atomic_long early[KINDS], *counts = early;
static long first_packets;
static struct ibv_context_ops real;

__attribute__((constructor)) static void share_counts(void)
{
    counts = mmap(NULL, sizeof early, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

static int post_send(struct ibv_qp *queue_pair, struct ibv_send_wr *request, struct ibv_send_wr **bad)
{
    for (struct ibv_send_wr *each = request; each; each = each->next)
        counts[REQUESTS]++;
    return real.post_send(queue_pair, request, bad);
}

static int poll_cq(struct ibv_cq *queue, int room, struct ibv_wc *completions)
{
    int found = real.poll_cq(queue, room, completions);
    if (found > 0)
        counts[COMPLETIONS] += found;
    return found;
}

/* Each provider calls this in libibverbs when it opens a device. */
void verbs_set_ops(struct verbs_context *context, const void *operations)
{
    void (*next)(struct verbs_context *, const void *) = dlsym(dlopen("libibverbs.so.1", RTLD_LAZY), "verbs_set_ops");
    next(context, operations);
    if (context->context.ops.post_send != post_send) {
        real = context->context.ops;
        context->context.ops.post_send = post_send, context->context.ops.poll_cq = poll_cq;
    }
}

extern void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
extern void *__memmove_chk(void *, const void *, size_t, size_t);

void *malloc(size_t size)
{
    counts[ALLOCATIONS]++;
    return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    counts[ALLOCATIONS]++;
    return __libc_calloc(count, size);
}

void *realloc(void *old, size_t size)
{
    counts[ALLOCATIONS]++;
    return __libc_realloc(old, size);
}

void *memcpy(void *into, const void *from, size_t len)
{
    if (len >= LEAST_COPY)
        counts[COPIED] += len;
    return __memmove_chk(into, from, len, len);
}

static long packets(void)
{
    long count = 0;
    FILE *file = fopen("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts", "r");
    if (file && fscanf(file, "%ld", &count) != 1)
        count = 0;
    return file && fclose(file) ? 0 : count;
}

void counts_begin(void)
{
    first_packets = packets();
    for (int kind = 0; kind < KINDS; kind++)
        counts[kind] = 0;
}

void counts_print(long messages)
{
    const char *names[] = {"requests", "completions", "copied", "allocations"};
    for (int kind = 0; kind < KINDS; kind++)
        printf("%s %.4f ", names[kind], (double)counts[kind] / messages);
    printf("packets %.4f", (double)(packets() - first_packets) / messages);
}
