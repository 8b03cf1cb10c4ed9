// NVIDIA's driver and NCCL in one library, so that the code which calls them runs without a GPU.
//
// It has one device, whose memory is the host's and whose streams do their work at once. Only a
// communicator of one rank can move data. It aborts the process when a rule of the real ones is broken.
// STAND_IN_VERSION sets NCCL's version.

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REQUIRE(condition, rule) \
    if (!(condition)) fprintf(stderr, "stand-in: %s: %s\n", __func__, rule), abort()

enum { IN_PROGRESS = 7, RELAXED = 2, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901 };
typedef void *Handle;

// The driver

static char primary;
static _Thread_local Handle contexts[8];
static _Thread_local int depth, capture_mode;
static _Atomic Handle captured;
static atomic_int is_capture_ruined;

#define ON_DEVICE REQUIRE(contexts[depth] == &primary, "no context is current")
// While any thread captures, only a thread in the relaxed mode may make such a call.
#define UNSAFE_IN_CAPTURE \
    ON_DEVICE;            \
    if (captured && capture_mode != RELAXED) return is_capture_ruined = 1, CAPTURE_UNSUPPORTED

int cuInit(unsigned flags) { return 0; }
int cuGetErrorString(int error, const char **text) { return *text = "as the stand-in says", 0; }
int cuGetErrorName(int error, const char **text) { return cuGetErrorString(error, text); }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int len, int device) { return strcpy(name, "stand-in"), 0; }
int cuDeviceGetPCIBusId(char *id, int len, int device) { return strcpy(id, "0000:00:00.0"), 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, 7, 16), 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 1, 0; }
int cuDevicePrimaryCtxRetain(Handle *context, int device) { return *context = &primary, 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxGetCurrent(Handle *context) { return *context = contexts[depth], 0; }
int cuCtxSetCurrent(Handle context) { return contexts[depth] = context, 0; }
int cuCtxPushCurrent_v2(Handle context) { return contexts[++depth] = context, 0; }
int cuCtxPopCurrent_v2(Handle *context) { return *context = contexts[depth--], 0; }
int cuCtxSynchronize(void) { UNSAFE_IN_CAPTURE; return 0; }

int cuStreamCreate(Handle *stream, unsigned flags) { ON_DEVICE; return *stream = malloc(1), 0; }
int cuStreamDestroy_v2(Handle stream) { return free(stream), 0; }
int cuStreamSynchronize(Handle stream) { UNSAFE_IN_CAPTURE; return 0; }
int cuStreamWaitEvent(Handle stream, Handle event, unsigned flags) { ON_DEVICE; return 0; }
int cuEventCreate(Handle *event, unsigned flags) { ON_DEVICE; return *event = malloc(1), 0; }
int cuEventDestroy_v2(Handle event) { return free(event), 0; }
int cuEventRecord(Handle event, Handle stream) { ON_DEVICE; return 0; }
int cuEventQuery(Handle event) { UNSAFE_IN_CAPTURE; return 0; }

int cuStreamBeginCapture_v2(Handle stream, int mode) { return captured = stream, 0; }
int cuStreamIsCapturing(Handle stream, int *status) { return *status = stream && stream == captured, 0; }
int cuStreamEndCapture(Handle stream, Handle *graph) {
    captured = *graph = NULL;
    return is_capture_ruined ? CAPTURE_INVALIDATED : 0;
}
int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = capture_mode;
    capture_mode = *mode;
    return *mode = previous, 0;
}

int cuMemAllocAsync(void **memory, size_t len, Handle stream) {
    UNSAFE_IN_CAPTURE;
    return *memory = malloc(len), 0;
}
int cuMemFreeAsync(void *memory, Handle stream) { UNSAFE_IN_CAPTURE; return free(memory), 0; }
int cuMemsetD8Async(void *to, unsigned char byte, size_t len, Handle stream) {
    return memset(to, byte, len), 0;
}
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t len, Handle stream) { return memcpy(to, from, len), 0; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t len, Handle stream) { return memcpy(to, from, len), 0; }

// NCCL

typedef struct { char bytes[128]; } Id;
typedef struct { size_t size; unsigned magic, version; int blocking; } Config;
typedef struct Comm {
    int size, color;
    atomic_int state;
    struct Comm *_Atomic *child;
} Comm;
typedef struct { void *bytes; size_t len; } Message;

static atomic_int has_exited;
static _Thread_local Message sends[64], receives[64];
static _Thread_local int send_count, receive_count;

#define ALIVE REQUIRE(!has_exited, "NCCL's exit handler has run")
#define READY(comm) \
    ALIVE;          \
    ON_DEVICE;      \
    REQUIRE(comm->state != IN_PROGRESS, "the communicator is busy")

static void note_exit(void) { has_exited = 1; }

static Comm *new_comm(int size, Config *config) {
    REQUIRE(config->magic == 0xcafebeef, "the configuration is not initialised");
    Comm *comm = calloc(1, sizeof *comm);
    comm->size = size;
    return comm;
}

int ncclGetVersion(int *code) { return *code = atoi(getenv("STAND_IN_VERSION") ?: "23007"), 0; }
const char *ncclGetErrorString(int status) { return "an error"; }
const char *ncclGetLastError(Comm *comm) { return ""; }
int ncclGetUniqueId(Id *id) {
    fprintf(stderr, "stand-in: interfaces %s\n", getenv("NCCL_SOCKET_IFNAME") ?: "unset");
    return 0;
}
int ncclCommInitRankConfig(Comm **comm, int size, Id id, int rank, Config *config) {
    ON_DEVICE;
    static atomic_flag has_handler;
    if (!atomic_flag_test_and_set(&has_handler)) atexit(note_exit);
    return *comm = new_comm(size, config), 0;
}

// The part's handle may appear even after its parent is ready again.
static void *finish_split(void *parent) {
    Comm *comm = parent, *_Atomic *child = comm->child;
    int has_part = comm->color >= 0;
    usleep(2000);
    comm->state = 0;
    usleep(2000);
    if (has_part) *child = new_comm(1, &(Config){.magic = 0xcafebeef});
    return NULL;
}
int ncclCommSplit(Comm *comm, int color, int key, Comm *_Atomic *child, Config *config) {
    READY(comm);
    REQUIRE(color >= -1 && !config->blocking, "a bad color, or a blocking part");
    *child = NULL;
    comm->child = child, comm->color = color, comm->state = IN_PROGRESS;
    pthread_t thread;
    pthread_create(&thread, NULL, finish_split, comm);
    pthread_detach(thread);
    return IN_PROGRESS;
}

int ncclCommGetAsyncError(Comm *comm, int *state) { ALIVE; return *state = comm->state, 0; }
int ncclCommCount(Comm *comm, int *count) { READY(comm); return *count = comm->size, 0; }
int ncclCommFinalize(Comm *comm) { READY(comm); return 0; }
int ncclCommAbort(Comm *comm) { ALIVE; return 0; }
int ncclCommDestroy(Comm *comm) {
    READY(comm);
    fprintf(stderr, "stand-in: destroyed\n");
    return free(comm), 0;
}

static size_t bytes_of(size_t count, int type, Comm *comm, Handle stream) {
    READY(comm);
    REQUIRE(comm->size == 1, "it cannot move data between ranks");
    REQUIRE(!stream || stream != captured, "the stream is being captured");
    return count * (size_t[]){1, 1, 4, 4, 8, 8, 2, 4, 8, 2}[type];
}

int ncclAllGather(void *from, void *to, size_t count, int type, Comm *comm, Handle stream) {
    return memmove(to, from, bytes_of(count, type, comm, stream)), 0;
}
int ncclAllReduce(void *from, void *to, size_t count, int type, int op, Comm *comm, Handle stream) {
    return ncclAllGather(from, to, count, type, comm, stream);
}
int ncclReduceScatter(void *from, void *to, size_t count, int type, int op, Comm *comm, Handle stream) {
    return ncclAllGather(from, to, count, type, comm, stream);
}
int ncclBroadcast(void *from, void *to, size_t count, int type, int root, Comm *comm, Handle stream) {
    return ncclAllGather(from, to, count, type, comm, stream);
}
int ncclReduce(void *from, void *to, size_t count, int type, int op, int root, Comm *comm, Handle stream) {
    return ncclAllGather(from, to, count, type, comm, stream);
}
int ncclSend(void *from, size_t count, int type, int peer, Comm *comm, Handle stream) {
    return sends[send_count++] = (Message){from, bytes_of(count, type, comm, stream)}, 0;
}
int ncclRecv(void *to, size_t count, int type, int peer, Comm *comm, Handle stream) {
    return receives[receive_count++] = (Message){to, bytes_of(count, type, comm, stream)}, 0;
}
int ncclGroupStart(void) { return send_count = receive_count = 0; }
int ncclGroupEnd(void) {
    REQUIRE(send_count == receive_count, "a message to oneself needs both its ends in one group");
    for (int i = 0; i < send_count; i++) memmove(receives[i].bytes, sends[i].bytes, sends[i].len);
    return 0;
}
