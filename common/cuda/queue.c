#include "common/cuda/queue.h"

#include "common/cuda/pins.h"

int gpu_queue_open(struct gpu_queue *queue, CUevent after, struct error *err) {
    CUstream stream;
    int r = CUDA_CALL(err, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    if (r < 0)
        return r;
    queue->stream = stream;
    /* Only a wait for a blocking event sleeps. Any other kind of wait spins. */
    for (size_t i = 0; r == 0 && i < QUEUED_CHUNKS; i++)
        r = CUDA_CALL(err, cuEventCreate, &queue->events[i],
                      CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING);
    return r < 0 ? r : CUDA_CALL(err, cuStreamWaitEvent, stream, after, 0);
}

int gpu_queue_wait(struct gpu_queue *queue, struct error *err) {
    memset(queue->awaited, 0, sizeof queue->awaited);
    int r = CUDA_CALL(err, cuEventRecord, queue->events[0], queue->stream);
    if (r == 0)
        r = CUDA_CALL(err, cuEventSynchronize, queue->events[0]);
    /* No copy may remain in flight after a failure either. */
    if (r < 0)
        cuda.cuStreamSynchronize(queue->stream);
    return r;
}

bool gpu_queue_close(struct gpu_queue *queue) {
    if (!queue->stream)
        return true;
    struct error ignored;
    if (queue->events[0])
        gpu_queue_wait(queue, &ignored);
    bool healthy = cuda.cuStreamSynchronize(queue->stream) == CUDA_SUCCESS;
    healthy &= cuda.cuStreamDestroy(queue->stream) == CUDA_SUCCESS;
    for (size_t i = 0; i < QUEUED_CHUNKS; i++)
        healthy &= !queue->events[i] || cuda.cuEventDestroy(queue->events[i]) == CUDA_SUCCESS;
    *queue = (struct gpu_queue){.context = queue->context, .device = queue->device};
    return healthy;
}

static int queue_pitched(const struct rows *rows, uint8_t *host, bool to_host, CUstream stream,
                         struct error *err) {
    CUDA_MEMCPY2D copy = {.WidthInBytes = rows->width, .Height = rows->count};
    if (to_host) {
        copy.srcMemoryType = CU_MEMORYTYPE_DEVICE;
        copy.srcDevice = rows->address;
        copy.srcPitch = (size_t)rows->address_pitch;
        copy.dstMemoryType = CU_MEMORYTYPE_HOST;
        copy.dstHost = host;
        copy.dstPitch = rows->stream_pitch;
    } else {
        copy.srcMemoryType = CU_MEMORYTYPE_HOST;
        copy.srcHost = host;
        copy.srcPitch = rows->stream_pitch;
        copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
        copy.dstDevice = rows->address;
        copy.dstPitch = (size_t)rows->address_pitch;
    }
    return CUDA_CALL(err, cuMemcpy2DAsync, &copy, stream);
}

int gpu_copy_rows_async(const struct rows *rows, uint8_t *host, bool to_host, CUstream stream,
                        struct error *err) {
    /* The driver takes pitches from the width up to 2^31 - 1. */
    if (rows->count > 1 && rows->address_pitch >= (int64_t)rows->width &&
        rows->address_pitch <= INT32_MAX && rows->stream_pitch <= INT32_MAX)
        return queue_pitched(rows, host, to_host, stream, err);
    int r = 0;
    for (uint64_t i = 0; r == 0 && i < rows->count; i++, host += rows->stream_pitch) {
        CUdeviceptr device = rows->address + i * (uint64_t)rows->address_pitch;
        r = to_host ? CUDA_CALL(err, cuMemcpyDtoHAsync, host, device, rows->width, stream)
                    : CUDA_CALL(err, cuMemcpyHtoDAsync, device, host, rows->width, stream);
    }
    return r;
}

struct chunk {
    const struct gpu_queue *queue;
    uint64_t begin;
    uint8_t *staging;
    struct error *err;
    struct rows held; /* not queued yet, in case the next run continues it */
};

static int queue_held(const struct chunk *chunk) {
    const struct gpu_copy *copy = &chunk->queue->copy;
    if (!chunk->held.count)
        return 0;
    pin_await(copy->mapping, (uint64_t)(chunk->staging - copy->mapping->data));
    return gpu_copy_rows_async(&chunk->held, chunk->staging + (chunk->held.stream - chunk->begin),
                               copy->to_staging, chunk->queue->stream, chunk->err);
}

static int merge_rows(void *context, const struct rows *rows) {
    struct chunk *chunk = context;
    struct rows *held = &chunk->held;
    if (rows->route % MAX_GPU_QUEUES != chunk->queue->number)
        return 0;
    if (held->count == 1 && rows->count == 1 && rows->route == held->route &&
        rows->address == held->address + held->width &&
        rows->stream == held->stream + held->width) {
        held->width += rows->width;
        return 0;
    }
    int r = queue_held(chunk);
    *held = *rows;
    return r;
}

/* Queues the chunk, and waits for the oldest one if the queue is full. */
static int queue_chunk(void *context, uint64_t begin, uint64_t end, uint8_t *staging,
                       struct error *err) {
    struct gpu_queue *queue = context;
    struct chunk chunk = {queue, begin, staging, err, {0}};
    int r = cuda_enter(queue->context, err);
    if (r < 0)
        return r;
    if ((r = regions_walk(queue->copy.regions, begin, end, merge_rows, &chunk)) == 0)
        r = queue_held(&chunk);
    queue->awaited[queue->turn] = chunk.held.count > 0;
    if (r == 0 && chunk.held.count)
        r = CUDA_CALL(err, cuEventRecord, queue->events[queue->turn], queue->stream);
    queue->turn = (queue->turn + 1) % QUEUED_CHUNKS;
    if (r == 0 && queue->awaited[queue->turn])
        r = CUDA_CALL(err, cuEventSynchronize, queue->events[queue->turn]);
    cuda_leave();
    return r;
}

static int drain(void *context, struct error *err) {
    struct gpu_queue *queue = context;
    /* Giving up here would leave copies in flight, so it is worth a second try. */
    int r = cuda_enter(queue->context, err);
    if (r < 0 && (r = cuda_enter(queue->context, err)) < 0)
        return r;
    r = gpu_queue_wait(queue, err);
    cuda_leave();
    return r;
}

struct copy_backend gpu_queue_backend(struct gpu_queue *queue, uint32_t number,
                                      struct gpu_copy copy) {
    queue->number = number;
    queue->copy = copy;
    return (struct copy_backend){queue_chunk, queue, 1, QUEUED_CHUNKS - 1, drain};
}
