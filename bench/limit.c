/*
 * What two processes can do through shared memory, with no socket around it.
 *
 *   limit trips|large SECONDS SERVER_CPU CLIENT_CPU
 *
 *   trips  64 B there and back: each side copies in, raises a count, and spins on the other's
 *   large  64 KiB writes into a ring of a lane's size, copied out by the other side
 */
#include "common.h"

#include <stdatomic.h>
#include <sys/mman.h>

enum { RING = 256 << 10 };

static struct {
    _Alignas(4096) char ring[RING];
    struct {
        _Alignas(128) char bytes[SMALL];
        atomic_long count;
    } side[2];
} *shared;
static char message[LARGE] __attribute__((aligned(4096)));
static long done;

static void await_count(int side, long least)
{
    while (atomic_load_explicit(&shared->side[side].count, memory_order_acquire) < least)
        ;
}

static void publish(int side, long count)
{
    atomic_store_explicit(&shared->side[side].count, count, memory_order_release);
}

static void trip(void)
{
    memcpy(shared->side[0].bytes, message, SMALL);
    publish(0, ++done);
    await_count(1, done);
    memcpy(message, shared->side[1].bytes, SMALL);
}

static void echo(void)
{
    await_count(0, ++done);
    memcpy(message, shared->side[0].bytes, SMALL);
    memcpy(shared->side[1].bytes, message, SMALL);
    publish(1, done);
}

static void write_one(void)
{
    await_count(1, done + 1 - RING / LARGE);
    memcpy(shared->ring + done * LARGE % RING, message, LARGE);
    publish(0, ++done);
}

static void read_one(void)
{
    await_count(0, done + 1);
    memcpy(message, shared->ring + done * LARGE % RING, LARGE);
    publish(1, ++done);
}

int main(int argc, char **argv)
{
    CHECK(argc == 5);
    bool is_large = !strcmp(argv[1], "large");
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    pid_t server = fork_helper();
    pin(atoi(argv[server ? 4 : 3]));
    while (!server)
        is_large ? read_one() : echo();
    repeat(atof(argv[2]) / 10, is_large ? write_one : trip);
    double start = seconds_now();
    long count = repeat(atof(argv[2]), is_large ? write_one : trip);
    await_count(1, done);
    printf("rate %.1f\n", count / (seconds_now() - start));
    CHECK(!kill(server, SIGKILL) && waitpid(server, NULL, 0) == server);
    return 0;
}
