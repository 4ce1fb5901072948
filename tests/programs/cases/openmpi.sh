# Open MPI over its TCP transport: two ranks exchange 3000 checked messages each way.
# packages: openmpi-bin libopenmpi-dev gcc
# shellcheck shell=bash

cat > m.c <<'END'
#include <mpi.h>
int main(int c, char **v) {
    static int out[8192], in[8192]; int me;
    MPI_Init(&c, &v); MPI_Comm_rank(MPI_COMM_WORLD, &me);
    for (int i = 0; i < 3000; i++) {
        for (int j = 0; j < 8192; j++) out[j] = i * 31 + j + me;
        MPI_Sendrecv(out, 8192, MPI_INT, !me, 0, in, 8192, MPI_INT, !me, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int j = 0; j < 8192; j++) if (in[j] != i * 31 + j + !me) MPI_Abort(MPI_COMM_WORLD, 1);
    }
    return MPI_Finalize();
}
END
mpicc -O m.c -o m || fail mpicc
begin
TMPDIR=$D $WRAP mpirun --allow-run-as-root --oversubscribe --bind-to none -n 2 --mca pml ob1 --mca btl tcp,self \
    --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1 ./m || fail "the messages differ"
finish $((2 * 3000 * 32768))
