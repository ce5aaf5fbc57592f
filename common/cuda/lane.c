#include "common/cuda/lane.h"

int gpu_lane_open(struct gpu_lane *lane, CUevent after, struct error *err) {
    CUstream stream;
    int r = CUDA_CALL(err, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    if (r < 0)
        return r;
    lane->stream = stream;
    return CUDA_CALL(err, cuStreamWaitEvent, stream, after, 0);
}

bool gpu_lane_close(struct gpu_lane *lane) {
    if (!lane->stream)
        return true;
    bool healthy = cuda.cuStreamSynchronize(lane->stream) == CUDA_SUCCESS;
    healthy &= cuda.cuStreamDestroy(lane->stream) == CUDA_SUCCESS;
    lane->stream = NULL;
    return healthy;
}

struct batch {
    const struct gpu_lane *lanes;
    const struct gpu_lane *current; /* entered, and perhaps with copies in flight */
    uint64_t begin;
    uint8_t *image;
    bool to_image;
    struct error *err;
};

static int finish_lane(struct batch *batch, struct error *err) {
    if (!batch->current)
        return 0;
    int r = CUDA_CALL(err, cuStreamSynchronize, batch->current->stream);
    cuda_leave();
    batch->current = NULL;
    return r;
}

static int queue_pitched(const struct batch *batch, const struct rows *rows, uint8_t *host) {
    CUDA_MEMCPY2D copy = {.WidthInBytes = rows->width, .Height = rows->count};
    if (batch->to_image) {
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
    return CUDA_CALL(batch->err, cuMemcpy2DAsync, &copy, batch->current->stream);
}

static int queue_rows(void *context, const struct rows *rows) {
    struct batch *batch = context;
    const struct gpu_lane *lane = &batch->lanes[rows->lane];
    int r = 0;
    if (batch->current != lane) {
        if ((r = finish_lane(batch, batch->err)) < 0 ||
            (r = cuda_enter(lane->context, batch->err)) < 0)
            return r;
        batch->current = lane;
    }
    uint8_t *host = batch->image + (rows->stream - batch->begin);
    /* The driver takes pitches from the width up to 2^31 - 1. */
    if (rows->count > 1 && rows->address_pitch >= (int64_t)rows->width &&
        rows->address_pitch <= INT32_MAX && rows->stream_pitch <= INT32_MAX)
        return queue_pitched(batch, rows, host);
    for (uint64_t i = 0; r == 0 && i < rows->count; i++, host += rows->stream_pitch) {
        CUdeviceptr device = rows->address + i * (uint64_t)rows->address_pitch;
        r = batch->to_image
                ? CUDA_CALL(batch->err, cuMemcpyDtoHAsync, host, device, rows->width, lane->stream)
                : CUDA_CALL(batch->err, cuMemcpyHtoDAsync, device, host, rows->width, lane->stream);
    }
    return r;
}

int gpu_copy(const struct gpu_lane *lanes, const struct regions *regions, uint64_t begin,
             uint64_t end, uint8_t *image, bool to_image, struct error *err) {
    struct batch batch = {lanes, NULL, begin, image, to_image, err};
    struct error later;
    int r = regions_walk(regions, begin, end, queue_rows, &batch);
    int finished = finish_lane(&batch, r < 0 ? &later : err);
    return r < 0 ? r : finished;
}
