/* MPI's collectives on floats, timed by the method of `c10d bench`.
 * Usage: mpirun collectives NAME BYTES... Prints microseconds per call, a line for each size.
 * Where I_MPI_SHM_HEAP is set, the buffers come from MPI_Alloc_mem, and so from Intel's shared heap. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { PERIOD = 1021, BATCHES = 7, MOST_CALLS = 10000 };
static const double BATCH_TIME = 0.010;

enum kind { ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, PING_PONG, BARRIER, KINDS };
static const char *const NAMES[KINDS] = {
    "all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "ping_pong", "barrier"};

static enum kind kind;
static float pattern[PERIOD], *input, *output;
static size_t block, total;
static int rank, ranks, root;

static long long nanos(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* The first four kinds work in place, and the others from one buffer to another. */
static void prepare(void) {
    float *to = kind > ALL_GATHER ? input : kind == ALL_GATHER ? output + rank * block : output;
    size_t count = kind == ALL_GATHER ? block : total;
    for (size_t at = 0; at < count; at += PERIOD)
        memcpy(to + at, pattern, (count - at < PERIOD ? count - at : PERIOD) * sizeof(float));
    root = (root + 1) % ranks;
}

static void call(void) {
    MPI_Comm world = MPI_COMM_WORLD;
    int count = (int)block;
    switch (kind) {
    case ALL_REDUCE:
        MPI_Allreduce(MPI_IN_PLACE, output, count, MPI_FLOAT, MPI_SUM, world);
        break;
    case REDUCE:
        MPI_Reduce(rank == root ? MPI_IN_PLACE : output, rank == root ? output : NULL, count, MPI_FLOAT, MPI_SUM, root, world);
        break;
    case BROADCAST:
        MPI_Bcast(output, count, MPI_FLOAT, root, world);
        break;
    case ALL_GATHER:
        MPI_Allgather(MPI_IN_PLACE, 0, MPI_FLOAT, output, count, MPI_FLOAT, world);
        break;
    case REDUCE_SCATTER:
        MPI_Reduce_scatter_block(input, output, count, MPI_FLOAT, MPI_SUM, world);
        break;
    case ALL_TO_ALL:
        MPI_Alltoall(input, count, MPI_FLOAT, output, count, MPI_FLOAT, world);
        break;
    case PING_PONG:
        for (int turn = 0; turn < 2; turn++)
            if (turn == rank % 2)
                MPI_Send(input, count, MPI_FLOAT, rank ^ 1, 0, world);
            else
                MPI_Recv(output, count, MPI_FLOAT, rank ^ 1, 0, world, MPI_STATUS_IGNORE);
        break;
    default:
        MPI_Barrier(world);
    }
}

static float value(int owner, size_t index) { return (float)(index % PERIOD + owner); }

static float sum(size_t index) { return ranks * value(0, index) + ranks * (ranks - 1) / 2; }

static float expected(size_t index) {
    switch (kind) {
    case ALL_REDUCE: return sum(index);
    case REDUCE: return rank == root ? sum(index) : value(rank, index);
    case BROADCAST: return value(root, index);
    case ALL_GATHER: return value(index / block, index % block);
    case REDUCE_SCATTER: return sum(rank * block + index);
    case ALL_TO_ALL: return value(index / block, rank * block + index % block);
    default: return value(rank ^ 1, index);
    }
}

/* The slowest rank's mean time per call, in seconds. */
static double batch(int calls) {
    long long spent = 0;
    memset(output, 0x7f, total * sizeof(float));
    MPI_Barrier(MPI_COMM_WORLD);
    for (int index = 0; index < calls; index++) {
        prepare();
        long long started = nanos();
        call();
        spent += nanos() - started;
    }
    double mean = spent / 1e9 / calls;
    MPI_Allreduce(MPI_IN_PLACE, &mean, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    for (size_t index = 0; index < (kind == REDUCE_SCATTER ? block : total); index += 1 + total / 65537)
        if (output[index] != expected(index))
            MPI_Abort(MPI_COMM_WORLD, 1);
    return mean;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static float *allocate(size_t count) {
    float *buffer = NULL;
    if (getenv("I_MPI_SHM_HEAP"))
        MPI_Alloc_mem(count * sizeof(float), MPI_INFO_NULL, &buffer);
    else
        buffer = malloc(count * sizeof(float));
    if (!buffer)
        MPI_Abort(MPI_COMM_WORLD, 2);
    return buffer;
}

static void release(float *buffer) {
    if (getenv("I_MPI_SHM_HEAP"))
        MPI_Free_mem(buffer);
    else
        free(buffer);
}

static double measure(size_t bytes) {
    size_t blocks = kind >= ALL_GATHER && kind <= ALL_TO_ALL ? ranks : 1;
    block = kind == BARRIER ? 0 : bytes / sizeof(float) / blocks;
    total = block * blocks;
    input = allocate(total + 1);
    output = allocate(total + 1);

    batch(2);
    double fitting = BATCH_TIME / batch(2), means[BATCHES];
    int calls = fitting < 2 ? 2 : fitting > MOST_CALLS ? MOST_CALLS : (int)fitting;
    for (int index = 0; index < BATCHES; index++)
        means[index] = batch(calls);
    qsort(means, BATCHES, sizeof *means, ascending);
    release(input);
    release(output);
    return means[BATCHES / 2];
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    while (kind < KINDS && (argc < 2 || strcmp(argv[1], NAMES[kind])))
        kind++;
    if (kind == KINDS)
        MPI_Abort(MPI_COMM_WORLD, 2);
    for (int index = 0; index < PERIOD; index++)
        pattern[index] = value(rank, index);
    for (int index = 2; index < argc; index++) {
        double seconds = measure(strtoull(argv[index], NULL, 10));
        if (rank == 0)
            printf("%f\n", seconds * 1e6);
    }
    return MPI_Finalize();
}
