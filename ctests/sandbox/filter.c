/* filter kill|trap|refuse NUMBER COMMAND...
 * Runs the command under a seccomp filter that takes this action on one system call, and allows the rest. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>

#include "common.h"

int main(int argc, char **argv) {
    REQUIRE(argc > 3);
    unsigned action = !strcmp(argv[1], "kill")   ? SECCOMP_RET_KILL_PROCESS
                      : !strcmp(argv[1], "trap") ? SECCOMP_RET_TRAP
                                                 : SECCOMP_RET_ERRNO | ENOSYS;
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, atoi(argv[2]), 0, 1),
        BPF_STMT(BPF_RET | BPF_K, action),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof steps / sizeof *steps, steps};
    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
    execvp(argv[3], argv + 3);
    REQUIRE(!"the command could be run");
}
