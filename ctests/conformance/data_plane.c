/* Writes and reads that take no lock, while other threads take the socket from under them. */
#include "harness.h"

#include <stdatomic.h>
#include <sys/mman.h>

enum { RECORDS = 20000 };

static atomic_long begun;

static void *write_records(void *fd)
{
    for (long record = 0; record < RECORDS; record++) {
        begun = record + 1;
        EQUAL(write(FD(fd), &record, sizeof record), sizeof record);
    }
    return NULL;
}

/* Reads records that count up from `next` until the file ends, and returns the one after the last. */
static long expect_records(int fd, long next)
{
    for (long record; next < RECORDS; next++) {
        ssize_t got = read(fd, &record, sizeof record);
        if (got == 0)
            break;
        if (got < (ssize_t)sizeof record)
            EQUAL(recv(fd, (char *)&record + got, sizeof record - got, MSG_WAITALL), sizeof record - got);
        EQUAL(record, next);
    }
    return next;
}

CASE(each_write_beside_a_dup2_goes_to_the_peer_or_to_the_new_file, ANCHORED)
{
    for (int round = 0; round < 5; round++) {
        pair p = new_pair();
        int file = memfd_create("records", 0);
        begun = 0;
        pthread_t writer = spawn(write_records, p.client);
        while (begun < 1000)
            sched_yield();
        EQUAL(dup2(file, p.client), p.client);
        long begun_before = begun, at_peer = expect_records(p.server, 0);
        join(writer);
        CHECK(at_peer <= begun_before);
        OK(lseek(file, 0, SEEK_SET));
        EQUAL(expect_records(file, at_peer), RECORDS);
        close(file), close(p.client), close(p.server);
    }
}

static void *echo_until_a_zero(void *fd)
{
    for (char byte = 1; byte;) {
        EQUAL(read(FD(fd), &byte, 1), 1);
        EQUAL(write(FD(fd), &byte, 1), 1);
    }
    return NULL;
}

/* After many quick round trips, the read spins before it sleeps. */
CASE(a_waiting_read_beside_a_dup2_gets_the_peers_bytes_or_the_new_files, ANCHORED)
{
    int zeros = open("/dev/zero", O_RDWR);
    for (int round = 0; round < 10; round++) {
        pair p = new_pair();
        pthread_t echo = spawn(echo_until_a_zero, p.server);
        for (int trip = 0; trip < 300; trip++) {
            say(p.client, "x");
            hear(p.client, "x");
        }
        EQUAL(dup2(zeros, p.server), p.server);
        send(p.client, "x", 1, MSG_NOSIGNAL);
        join(echo);
        close(p.client), close(p.server);
    }
}

/* iperf3 ends its threads like this. */
static void *write_until_cancelled(void *fd)
{
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    for (;; begun++)
        if (write(FD(fd), "x", 1) != 1)
            abort();
}

CASE(a_socket_outlives_writers_that_are_cancelled_at_any_instruction, ANCHORED)
{
    pair p = new_pair();
    for (int round = 0; round < 20; round++) {
        begun = 0;
        pthread_t writer = spawn(write_until_cancelled, p.client);
        while (begun < 100)
            sched_yield();
        OK(pthread_cancel(writer));
        CHECK(join(writer) == PTHREAD_CANCELED);
        char got[4096];
        for (long left = begun, len; left > 0; left -= len)
            CHECK((len = read(p.server, got, left < 4096 ? left : 4096)) > 0);
        say(p.client, ".");
        /* The last write may have been made and not counted. */
        EQUAL(read(p.server, got, 1), 1);
        if (got[0] == 'x')
            hear(p.server, ".");
        else
            EQUAL(got[0], '.');
    }
}

CASE(duplicates_take_turns_on_one_stream, ANCHORED)
{
    pair p = new_pair(), copy = {dup(p.client), dup(p.server)};
    for (int i = 0; i < 300; i++) {
        say(i % 3 ? copy.client : p.client, "ab");
        hear(i % 5 ? copy.server : p.server, "ab");
    }
    say(copy.client, "c");
    hear(copy.server, "c");
    /* The numbers that were used last now become a pipe's. */
    int ends[2];
    OK(close(copy.client));
    OK(close(copy.server));
    OK(pipe(ends));
    say(p.client, "socket");
    EQUAL(write(ends[1], "pipe", 4), 4);
    EQUAL(write(ends[0], "x", 1), -1);
    EQUAL(read(ends[1], (char[1]){0}, 1), -1);
    hear(p.server, "socket");
    CHECK(!on_lane || takes_lane(p.client, p.server));
}
