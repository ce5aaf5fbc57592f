#include "daemon/relay/service.h"

#include <dlfcn.h>
#include <nccl.h>
#include <poll.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/base/symbols.h"
#include "common/cuda/pins.h"
#include "common/cuda/queue.h"
#include "common/net/frame.h"
#include "daemon/relay/commands.h"

_Static_assert(sizeof(ncclUniqueId) == NCCL_ID_BYTES, "NCCL's id must fit the commands");

/* clang-format off */
#define NCCL_FUNCTIONS(X) \
    X(ncclGetUniqueId) X(ncclCommInitRankConfig) X(ncclCommGetAsyncError) X(ncclAllGather) \
    X(ncclCommAbort) X(ncclGetErrorString)
/* clang-format on */

static struct { NCCL_FUNCTIONS(SYMBOL_FIELD) } nccl;

struct service {
    int socket;
    struct frame_reader reader;
    struct relay_command command;
    uint64_t deadline_ms;

    struct gpu_queue queue; /* its context is current once it has one */
    struct mappings batch;
    CUdeviceptr on_gpu;
    ncclComm_t communicator;
};

static int load_nccl(const char *path, struct error *err) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static bool loaded;
    pthread_mutex_lock(&mutex);
    void *library = loaded ? NULL : dlopen(*path ? path : "libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    loaded |= library && !symbols_find(library, SYMBOL_NAMES(NCCL_FUNCTIONS), &nccl);
    int r = loaded ? 0 : error_set(err, -ENODEV, "NCCL 2.14 or newer did not load: %s", dlerror());
    pthread_mutex_unlock(&mutex);
    return r;
}

static int check(ncclResult_t result, const char *call, struct error *err) {
    if (result == ncclSuccess || result == ncclInProgress)
        return 0;
    return error_set(err, -EIO, "%s failed: %s", call, nccl.ncclGetErrorString(result));
}
#define NCCL_CALL(err, name, ...) check(nccl.name(__VA_ARGS__), #name, err)

/* After a network error an operation may never complete, so nothing here waits blindly. */
static int await(struct service *service, bool stream_too, struct error *err) {
    for (;;) {
        ncclResult_t state = ncclSuccess;
        int r = NCCL_CALL(err, ncclCommGetAsyncError, service->communicator, &state);
        if (r < 0 || (r = check(state, "NCCL", err)) < 0)
            return r;
        CUresult result = state == ncclInProgress ? CUDA_ERROR_NOT_READY
                          : stream_too            ? cuda.cuStreamQuery(service->queue.stream)
                                                  : CUDA_SUCCESS;
        if (result != CUDA_ERROR_NOT_READY)
            return cuda_check(result, "cuStreamQuery", err);
        struct pollfd closed = {service->socket, POLLRDHUP, 0};
        if (ppoll(&closed, 1, &(struct timespec){.tv_nsec = 50000}, NULL) > 0 ||
            now_ms() > service->deadline_ms)
            return error_set(err, -ETIMEDOUT, "the other nodes did not answer in time");
    }
}

static int enter_gpu(struct service *service, struct error *err) {
    struct gpu_queue *queue = &service->queue;
    if (queue->context)
        return 0;
    struct span uuid = {service->command.uuid, sizeof service->command.uuid};
    CUcontext context;
    int r = cuda_load(err);
    if (r < 0 || (r = load_nccl(service->command.library, err)) < 0 ||
        (r = cuda_find_device(uuid, &queue->device, err)) < 0 ||
        (r = cuda_primary_context(queue->device, &context, err)) < 0 ||
        (r = cuda_enter(context, err)) < 0)
        return r;
    queue->context = context;
    return CUDA_CALL(err, cuStreamCreate, &queue->stream, CU_STREAM_NON_BLOCKING);
}

static int join(struct service *service, struct error *err) {
    const struct relay_command *command = &service->command;
    uint64_t size = command->slice * command->size;
    struct mapping *batch;
    int r = mappings_get(&service->batch, 0, size, frame_take_descriptor(&service->reader), &batch,
                         err);
    /* A copy to memory that is not pinned would wait for the stream, with no deadline. */
    if (r < 0 || (r = pin_now(batch, service->queue.context, service->queue.device, err)) < 0 ||
        (r = CUDA_CALL(err, cuMemAlloc, &service->on_gpu, size)) < 0)
        return r;
    ncclUniqueId id;
    memcpy(&id, command->nccl_id, sizeof id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    r = NCCL_CALL(err, ncclCommInitRankConfig, &service->communicator, (int)command->size, id,
                  (int)command->rank, &config);
    return r < 0 ? r : await(service, false, err);
}

/* Every node broadcasts its slice. */
static int exchange(struct service *service, struct error *err) {
    const struct mapping *batch = service->batch.list.at[0];
    CUstream stream = service->queue.stream;
    uint64_t slice = service->command.slice, own = slice * service->command.rank;
    int r =
        CUDA_CALL(err, cuMemcpyHtoDAsync, service->on_gpu + own, batch->data + own, slice, stream);
    if (r == 0)
        r = NCCL_CALL(err, ncclAllGather, (void *)(uintptr_t)(service->on_gpu + own),
                      (void *)(uintptr_t)service->on_gpu, slice, ncclUint8, service->communicator,
                      stream);
    /* The all-gather is on the stream only once NCCL has stopped reporting it as in progress. */
    if (r == 0 && (r = await(service, false, err)) == 0)
        r = CUDA_CALL(err, cuMemcpyDtoHAsync, batch->data, service->on_gpu, batch->size, stream);
    return r < 0 ? r : await(service, true, err);
}

static int run_command(struct service *service, struct relay_reply *reply) {
    struct error *err = &reply->error;
    service->deadline_ms = now_ms() + service->command.timeout_ms;
    int r = enter_gpu(service, err);
    if (r < 0)
        return r;
    if (service->command.kind != RELAY_MAKE_ID)
        return service->command.kind == RELAY_JOIN ? join(service, err) : exchange(service, err);
    return NCCL_CALL(err, ncclGetUniqueId, (ncclUniqueId *)reply->nccl_id);
}

static bool receive(struct service *service) {
    struct buffer *bytes = &service->reader.bytes;
    while (bytes->count < sizeof service->command) {
        poll(&(struct pollfd){service->socket, POLLIN, 0}, 1, -1);
        int r = frame_receive(&service->reader, service->socket);
        if (r < 0 && r != -EAGAIN)
            return false;
    }
    memcpy(&service->command, bytes->at, sizeof service->command);
    bytes->count = 0;
    return true;
}

static void *serve(void *argument) {
    struct service *service = argument;
    for (int r = 0; r == 0 && receive(service);) {
        struct relay_reply reply = {0};
        r = run_command(service, &reply);
        frame_send_packed(service->socket, (struct span){(uint8_t *)&reply, sizeof reply}, -1);
    }
    /* This may block, but nobody waits for it, and only the batch can still be written to. */
    if (service->communicator)
        nccl.ncclCommAbort(service->communicator);
    if (service->queue.context) {
        gpu_queue_close(&service->queue);
        if (service->on_gpu)
            cuda.cuMemFree(service->on_gpu);
        cuda_leave();
    }
    mappings_free(&service->batch);
    frame_reader_free(&service->reader);
    close(service->socket);
    free(service);
    return NULL;
}

void relay_service_start(int socket) {
    struct service *service = calloc(1, sizeof *service);
    pthread_t thread;
    if (service)
        service->socket = socket;
    if (service && thread_start(&thread, serve, service) == 0) {
        pthread_detach(thread);
    } else {
        close(socket);
        free(service);
    }
}
