/* Tests of the harness itself, which show that its checks fail when they should. */
#include "harness.h"

enum route { STRAIGHT, CROSSED, REFLECTED, SHIFTED };

/* Takes a client's bytes from its connection, puts them where the route says, and expects that end's own pattern. */
static void misdeliver(enum route route)
{
    char bytes[64];
    int listener = new_listener(), clients[2], servers[2];
    for (int i = 0; i < 2; i++)
        clients[i] = dial(listener), servers[i] = accept(listener, NULL, NULL);
    send_pattern(clients[0], 0, sizeof bytes);
    EQUAL(recv(servers[0], bytes, sizeof bytes, MSG_WAITALL), sizeof bytes);
    EQUAL(write(route == REFLECTED ? servers[0] : clients[route == CROSSED], bytes, sizeof bytes), sizeof bytes);
    expect_pattern(route == REFLECTED ? clients[0] : servers[route == CROSSED], route == SHIFTED ? 65536 : 0, sizeof bytes);
}

CASE(bytes_of_another_connection_direction_or_offset_are_caught, ANCHORED)
{
    for (enum route route = STRAIGHT; route <= SHIFTED; route++) {
        char complaint[1000] = "";
        FILE *errors = tmpfile();
        pid_t child = fork();
        if (!child) {
            dup2(fileno(errors), STDERR_FILENO);
            misdeliver(route);
            exit(0);
        }
        expect_exit(child, route == STRAIGHT ? 0 : 1 << 8);
        CHECK(pread(fileno(errors), complaint, sizeof complaint - 1, 0) >= 0);
        EQUAL(strstr(complaint, "wrong byte") != NULL, route != STRAIGHT);
    }
}

CASE(a_pattern_outlives_its_descriptor_and_a_reset, 0)
{
    pair p = new_pair();
    pattern sent = pattern_sent_by(p.client);
    int copy = dup(p.server);
    OK(close(p.server));
    send_pattern(p.client, 0, 100);
    await(copy, POLLIN);
    OK(setsockopt(p.client, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)) || close(p.client));
    await(copy, POLLHUP);
    EQUAL(pattern_received_by(copy), sent);
    CHECK(pattern_sent_by(copy) != sent);
}

/* Returns the exit status of this program with these arguments, and checks what it prints. */
static int run_self(const char *mode, const char *name, const char *wanted)
{
    char command[300], got[200] = "";
    snprintf(command, sizeof command, "/proc/%d/exe %s 127.0.0.1 127.0.0.1 listening_socket %s 2>&1", getpid(), mode, name);
    FILE *output = popen(command, "r");
    CHECK(fread(got, 1, sizeof got - 1, output) > 0 && strstr(got, wanted));
    return WEXITSTATUS(pclose(output));
}

CASE(a_misspelt_case_or_mode_fails, ANCHORED | SHM_ONLY)
{
    EQUAL(run_self("tcp", "", "1 passed, 0 failed"), 0);
    EQUAL(run_self("tcp", "half_clothes", "no case \"half_clothes\""), 2);
    EQUAL(run_self("shm", "", "no mode \"shm\""), 2);
}
