/* MPI's in-place all-reduce of floats, timed by the method of `c10d bench`.
 * Usage: mpirun all_reduce BYTES. Prints microseconds per call. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { PERIOD = 1021, BATCHES = 7, MOST_CALLS = 10000 };
static const double BATCH_TIME = 0.010;

static float pattern[PERIOD], *buffer;
static size_t count;
static int rank, ranks;

static long long nanos(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* The slowest rank's mean time per call, in seconds. */
static double batch(int calls) {
    long long total = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    for (int call = 0; call < calls; call++) {
        for (size_t at = 0; at < count; at += PERIOD)
            memcpy(buffer + at, pattern, (count - at < PERIOD ? count - at : PERIOD) * sizeof(float));
        long long started = nanos();
        MPI_Allreduce(MPI_IN_PLACE, buffer, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        total += nanos() - started;
    }
    double mean = total / 1e9 / calls;
    MPI_Allreduce(MPI_IN_PLACE, &mean, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    for (size_t index = 0; index < count; index++)
        if (buffer[index] != (float)(ranks * (index % PERIOD) + ranks * (ranks - 1) / 2))
            MPI_Abort(MPI_COMM_WORLD, 1);
    return mean;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    count = argc == 2 ? strtoull(argv[1], NULL, 10) / sizeof(float) : 0;
    buffer = count ? calloc(count, sizeof(float)) : NULL;
    if (!buffer)
        MPI_Abort(MPI_COMM_WORLD, 2);
    for (int index = 0; index < PERIOD; index++)
        pattern[index] = (float)(index + rank);

    batch(2);
    double fitting = BATCH_TIME / batch(2), means[BATCHES];
    int calls = fitting < 2 ? 2 : fitting > MOST_CALLS ? MOST_CALLS : (int)fitting;
    for (int index = 0; index < BATCHES; index++)
        means[index] = batch(calls);
    qsort(means, BATCHES, sizeof *means, ascending);
    if (rank == 0)
        printf("%f\n", means[BATCHES / 2] * 1e6);
    return MPI_Finalize();
}
