#include "common/cuda/lane.h"

#include "common/cuda/pins.h"

int gpu_lane_open(struct gpu_lane *lane, CUevent after, struct error *err) {
    CUstream stream;
    int r = CUDA_CALL(err, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    if (r < 0)
        return r;
    lane->stream = stream;
    /* Any other wait than for such an event spins. */
    for (size_t i = 0; r == 0 && i < LANE_QUEUED_CHUNKS; i++)
        r = CUDA_CALL(err, cuEventCreate, &lane->events[i],
                      CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING);
    return r < 0 ? r : CUDA_CALL(err, cuStreamWaitEvent, stream, after, 0);
}

int gpu_lane_wait(struct gpu_lane *lane, struct error *err) {
    memset(lane->awaited, 0, sizeof lane->awaited);
    int r = CUDA_CALL(err, cuEventRecord, lane->events[0], lane->stream);
    if (r == 0)
        r = CUDA_CALL(err, cuEventSynchronize, lane->events[0]);
    /* Nothing may be under way after a failure either. */
    if (r < 0)
        cuda.cuStreamSynchronize(lane->stream);
    return r;
}

bool gpu_lane_close(struct gpu_lane *lane) {
    if (!lane->stream)
        return true;
    struct error ignored;
    if (lane->events[0])
        gpu_lane_wait(lane, &ignored);
    bool healthy = cuda.cuStreamSynchronize(lane->stream) == CUDA_SUCCESS;
    healthy &= cuda.cuStreamDestroy(lane->stream) == CUDA_SUCCESS;
    for (size_t i = 0; i < LANE_QUEUED_CHUNKS; i++)
        healthy &= !lane->events[i] || cuda.cuEventDestroy(lane->events[i]) == CUDA_SUCCESS;
    *lane = (struct gpu_lane){.context = lane->context, .device = lane->device};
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

int gpu_queue_rows(const struct rows *rows, uint8_t *host, bool to_host, CUstream stream,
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
    const struct gpu_lane *lane;
    uint64_t begin;
    uint8_t *staging;
    struct error *err;
    struct rows held; /* not yet queued, in case the next run goes on from it */
};

static int queue_held(const struct chunk *chunk) {
    const struct gpu_copy *copy = &chunk->lane->copy;
    if (!chunk->held.count)
        return 0;
    pin_await(copy->mapping, (uint64_t)(chunk->staging - copy->mapping->data));
    return gpu_queue_rows(&chunk->held, chunk->staging + (chunk->held.stream - chunk->begin),
                          copy->to_staging, chunk->lane->stream, chunk->err);
}

static int merge_rows(void *context, const struct rows *rows) {
    struct chunk *chunk = context;
    struct rows *held = &chunk->held;
    if (rows->lane % MAX_LANES != chunk->lane->number)
        return 0;
    if (held->count == 1 && rows->count == 1 && rows->lane == held->lane &&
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
    struct gpu_lane *lane = context;
    struct chunk chunk = {lane, begin, staging, err, {0}};
    int r = cuda_enter(lane->context, err);
    if (r < 0)
        return r;
    if ((r = regions_walk(lane->copy.regions, begin, end, merge_rows, &chunk)) == 0)
        r = queue_held(&chunk);
    lane->awaited[lane->turn] = chunk.held.count > 0;
    if (r == 0 && chunk.held.count)
        r = CUDA_CALL(err, cuEventRecord, lane->events[lane->turn], lane->stream);
    lane->turn = (lane->turn + 1) % LANE_QUEUED_CHUNKS;
    if (r == 0 && lane->awaited[lane->turn])
        r = CUDA_CALL(err, cuEventSynchronize, lane->events[lane->turn]);
    cuda_leave();
    return r;
}

static int drain(void *context, struct error *err) {
    struct gpu_lane *lane = context;
    /* Giving up here would leave copies under way, so it is worth a second try. */
    int r = cuda_enter(lane->context, err);
    if (r < 0 && (r = cuda_enter(lane->context, err)) < 0)
        return r;
    r = gpu_lane_wait(lane, err);
    cuda_leave();
    return r;
}

struct mover_track gpu_lane_track(struct gpu_lane *lane, uint32_t number, struct gpu_copy copy) {
    lane->number = number;
    lane->copy = copy;
    return (struct mover_track){queue_chunk, lane, 1, LANE_QUEUED_CHUNKS - 1, drain};
}
