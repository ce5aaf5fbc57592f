/* A simulated libnccl.so.2, over the simulated driver. Ranks meet in shared memory, an operation
 * runs on its stream, and one whose peer has gone never completes. "hang-ncclAllGather" in the
 * driver's folder makes this rank such a peer, and "garble-ncclAllGather" changes what it gets. */
#include <fcntl.h>
#include <nccl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/sim/sim.h"

enum {
    MOST_RANKS = 8,
    MOST_BYTES = 64 << 20,
    POLLS = 3, /* how many polls an operation stays in progress */
};

struct meeting {
    atomic_int gpus[MOST_RANKS]; /* plus one */
    atomic_uint arrivals;
    uint8_t bytes[MOST_BYTES];
};

struct ncclComm {
    struct meeting *meeting;
    int rank, size, polls;
    bool joined;
    unsigned barriers;
    atomic_bool aborted, running;

    /* The operation, which is put on its stream only after some polls. */
    bool due;
    cudaStream_t stream;
    struct range *range;
    const uint8_t *from;
    uint8_t *to;
    size_t count;
};

#define ADMIT_NCCL()                               \
    do {                                           \
        if (admit(__func__, true) != CUDA_SUCCESS) \
            return ncclSystemError;                \
    } while (0)

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclInvalidUsage ? "invalid usage" : "unhandled system error";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    ADMIT_NCCL();
    struct handle handle = {.pid = getpid()};
    handle.descriptor = share_create(sizeof(struct meeting), &handle.id);
    memset(id, 0, sizeof *id);
    memcpy(id, &handle, sizeof handle);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    ADMIT_NCCL();
    if (!config || config->blocking != 0 || getenv("NCCL_COMM_BLOCKING"))
        violation("a blocking communicator can hang for ever");
    struct handle handle;
    memcpy(&handle, &id, sizeof handle);
    int descriptor = size <= MOST_RANKS ? share_open(&handle) : -1;
    if (descriptor < 0)
        return ncclSystemError;
    ncclComm_t comm = *out = calloc(1, sizeof *comm);
    if (!comm)
        abort();
    comm->meeting =
        mmap(NULL, sizeof *comm->meeting, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    close(descriptor);
    comm->rank = rank;
    comm->size = size;
    comm->polls = POLLS;
    comm->meeting->gpus[rank] = current_context()->gpu + 1;
    trace("communicator");
    return ncclInProgress;
}

static void barrier(ncclComm_t comm) {
    if (!is_set("hang-", "ncclAllGather"))
        comm->meeting->arrivals++;
    comm->barriers++;
    while (comm->meeting->arrivals < comm->barriers * (unsigned)comm->size && !comm->aborted)
        usleep(100);
}

static void gather(void *argument) {
    ncclComm_t comm = argument;
    memcpy(comm->meeting->bytes + comm->count * (size_t)comm->rank, comm->from, comm->count);
    barrier(comm);
    memcpy(comm->to, comm->meeting->bytes, comm->count * (size_t)comm->size);
    comm->to[comm->count / 2] ^= is_set("garble-", "ncclAllGather");
    barrier(comm);
    comm->range->pending--;
    comm->running = false;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    ADMIT_NCCL();
    *state = comm->polls-- > 0 ? ncclInProgress : ncclSuccess;
    for (int rank = 0; *state == ncclSuccess && rank < comm->size; rank++) {
        if (!comm->meeting->gpus[rank])
            *state = ncclInProgress;
        else if (rank != comm->rank && comm->meeting->gpus[rank] == comm->meeting->gpus[comm->rank])
            *state = ncclInvalidUsage;
    }
    comm->joined |= *state == ncclSuccess;
    if (*state == ncclSuccess && comm->due) {
        comm->due = false;
        comm->running = true;
        comm->range->pending++;
        if (cuLaunchHostFunc(comm->stream, gather, comm) != CUDA_SUCCESS) {
            comm->range->pending--;
            comm->running = false;
            *state = ncclUnhandledCudaError;
        }
    }
    return ncclSuccess;
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    ADMIT_NCCL();
    if (!comm->joined || comm->due || comm->running)
        violation("used a communicator with something still in progress");
    struct range *range = range_find((uintptr_t)to, count * (size_t)comm->size, true);
    if (type != ncclUint8 || count * (size_t)comm->size > MOST_BYTES || !range ||
        range != range_find((uintptr_t)from, count, true))
        return ncclInvalidArgument;
    comm->range = range;
    comm->from = range->bytes + ((uintptr_t)from - range->address);
    comm->to = range->bytes + ((uintptr_t)to - range->address);
    comm->count = count;
    comm->stream = stream;
    comm->due = true;
    comm->polls = POLLS;
    return ncclInProgress;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    comm->aborted = true;
    while (comm->running)
        usleep(100);
    munmap(comm->meeting, sizeof *comm->meeting);
    free(comm);
    trace("abort");
    return ncclSuccess;
}
