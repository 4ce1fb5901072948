/* memory CASE: busy connections in a process that is short of some kind of memory. */
#include <sys/mman.h>

#include "common.h"

#define CASE(name) if (!strcmp(argv[1], name) && (is_known = true))

enum { MIB = 1 << 20, CONNECTIONS = 100 };

static int fds[CONNECTIONS];

static long number_in(const char *path, const char *label) {
    static char text[8192];
    int fd = open(path, O_RDONLY);
    ssize_t len = read(fd, text, sizeof text - 1);
    REQUIRE(len > 0 && close(fd) == 0);
    text[len] = 0;
    return atol(strstr(text, label) + strlen(label));
}

static long status_bytes(const char *label) { return number_in("/proc/self/status", label) * 1024; }

static bool can_map(size_t len, int access) {
    return mmap(NULL, len, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;
}

/* Makes every connection busy, and returns how many get a lane. The first `sure` of them must. */
static int make_busy(int sure) {
    int lanes = 0;
    for (int i = 0; i < CONNECTIONS; i++) {
        fds[i] = dial();
        if (i < sure) await_lane(fds[i]);
        chat(fds[i], 40);
    }
    for (int i = 0; i < CONNECTIONS; i++) chat(fds[i], 20);
    for (int i = 0; i < CONNECTIONS; i++) lanes += is_on_lane(fds[i]);
    return lanes;
}

/* Leaves bytes unread on that many connections, which asks their group for more memory than a tight limit allows. */
static void fill_lanes(int count) {
    static char block[1 << 16];
    for (int i = 0; i < count; i++) REQUIRE(write(fds[i], block, sizeof block) == sizeof block);
    for (int i = 0; i < count; i++) REQUIRE(recv(fds[i], block, sizeof block, MSG_WAITALL) == sizeof block);
}

/* Touches many pages of a lane. */
static void echo_bulk(int fd) {
    static char block[1 << 15];
    for (int i = 0; i < 16; i++)
        REQUIRE(write(fd, block, sizeof block) == sizeof block && recv(fd, block, sizeof block, MSG_WAITALL) == sizeof block);
}

int main(int argc, char **argv) {
    bool is_known = false;
    REQUIRE(argc == 2);
    CASE("address-space") {
        REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){64 * MIB, 64 * MIB}) == 0);
        fill_lanes(make_busy(CONNECTIONS));
        REQUIRE(can_map(44 * MIB, PROT_NONE));
    }
    CASE("little-address-space") {
        long limit = status_bytes("VmSize:") + 4 * MIB;
        REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit}) == 0);
        REQUIRE(make_busy(0) == 0 && can_map(MIB, PROT_NONE));
    }
    /* Run this without CAP_IPC_LOCK. */
    CASE("locked") {
        REQUIRE(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8 * MIB, 8 * MIB}) == 0 && mlockall(MCL_FUTURE) == 0);
        fill_lanes(make_busy(1));
        REQUIRE(can_map(4 * MIB, PROT_READ));
    }
    CASE("locked-later") {
        make_busy(CONNECTIONS);
        long before = status_bytes("RssShmem:");
        /* Without privileges it may be refused, as on TCP. */
        REQUIRE(mlockall(MCL_CURRENT) == 0 || errno == ENOMEM);
        REQUIRE(status_bytes("RssShmem:") < before + 4 * MIB);
        for (int i = 0; i < CONNECTIONS; i++) chat(fds[i], 2);
    }
    CASE("mappings") {
        long limit = number_in("/proc/sys/vm/max_map_count", ""), page = sysconf(_SC_PAGESIZE), at = 1;
        char *area = mmap(NULL, (limit + 2) * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        /* Each readable page splits the area, which makes two more mappings. Then 100 are freed. */
        while (mprotect(area + at * page, page, PROT_READ) == 0) at += 2;
        REQUIRE(mprotect(area, 100 * page, PROT_NONE) == 0);
        REQUIRE(make_busy(0) == 0);
        for (at = 1; at < 70; at += 2) REQUIRE(mprotect(area + at * page, page, PROT_READ) == 0);
    }
    CASE("status-table") {
        /* Any limit keeps the lane itself small. */
        REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){1L << 40, 1L << 40}) == 0);
        long before = status_bytes("VmSize:");
        await_lane(dial());
        REQUIRE(status_bytes("VmSize:") - before < 8 * MIB);
    }
    /* Run this only where vm.overcommit_memory is 2, and nothing else needs memory. */
    CASE("overcommit") {
        int first = dial(), second = dial();
        await_lane(first);
        for (size_t len = 256 * MIB; len >= 4096; len /= 2)
            while (can_map(len, PROT_READ | PROT_WRITE)) {}
        echo_bulk(first), chat(second, 200), echo_bulk(second);
    }
    REQUIRE(is_known);
}
