#include "common/cuda/lane.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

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

static void unpin(struct mapping *mapping) {
    struct error err;
    if (cuda_enter(mapping->pinned_in, &err) == 0) {
        cuda.cuMemHostUnregister(mapping->data);
        cuda_leave();
    }
}

/* The policy belongs to the memfd, so it holds whichever process touches a page. */
static void place_near(const struct mapping *mapping, CUdevice device) {
    enum {
        BITS = 64,
        NODES = 1024
    };
    uint64_t nodes[NODES / BITS] = {0};
    int node;
    if (cuda.cuDeviceGetAttribute(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device) || node < 0 ||
        node >= NODES)
        return;
    nodes[node / BITS] = (uint64_t)1 << node % BITS;
    syscall(SYS_mbind, mapping->data, mapping->size, MPOL_PREFERRED, nodes, NODES + 1,
            MPOL_MF_MOVE);
}

int gpu_pin(struct mapping *mapping, const struct gpu_lane *lane, struct error *err) {
    int r = mapping->pin_tried ? 1 : cuda_enter(lane->context, err);
    if (r != 0)
        return MIN(r, 0);
    mapping->pin_tried = true;
    place_near(mapping, lane->device);
    image_populate(mapping->data, mapping->size);
    r = CUDA_CALL(err, cuMemHostRegister, mapping->data, mapping->size,
                  CU_MEMHOSTREGISTER_PORTABLE);
    if (r == 0) {
        mapping->pinned_in = lane->context;
        mapping->unpin = unpin;
    }
    cuda_leave();
    return r;
}

struct batch {
    const struct gpu_lane *lanes;
    const struct gpu_lane *current; /* entered, and perhaps with copies in flight */
    uint64_t begin;
    uint8_t *image;
    bool to_image;
    struct error *err;
    struct rows held; /* not yet queued, in case the next run goes on from it */
};

static int finish_lane(struct batch *batch, struct error *err) {
    if (!batch->current)
        return 0;
    int r = CUDA_CALL(err, cuStreamSynchronize, batch->current->stream);
    cuda_leave();
    batch->current = NULL;
    return r;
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

static int queue_rows(struct batch *batch, const struct rows *rows) {
    if (!rows->count)
        return 0;
    const struct gpu_lane *lane = &batch->lanes[rows->lane % MAX_LANES];
    int r = 0;
    if (batch->current != lane) {
        if ((r = finish_lane(batch, batch->err)) < 0 ||
            (r = cuda_enter(lane->context, batch->err)) < 0)
            return r;
        batch->current = lane;
    }
    return gpu_queue_rows(rows, batch->image + (rows->stream - batch->begin), batch->to_image,
                          lane->stream, batch->err);
}

static int merge_rows(void *context, const struct rows *rows) {
    struct batch *batch = context;
    struct rows *held = &batch->held;
    if (held->count == 1 && rows->count == 1 && rows->lane == held->lane &&
        rows->address == held->address + held->width &&
        rows->stream == held->stream + held->width) {
        held->width += rows->width;
        return 0;
    }
    int r = queue_rows(batch, held);
    *held = *rows;
    return r;
}

int gpu_copy(const struct gpu_lane *lanes, const struct regions *regions, uint64_t begin,
             uint64_t end, uint8_t *image, bool to_image, struct error *err) {
    struct batch batch = {lanes, NULL, begin, image, to_image, err, {0}};
    struct error later;
    int r = regions_walk(regions, begin, end, merge_rows, &batch);
    if (r == 0)
        r = queue_rows(&batch, &batch.held);
    int finished = finish_lane(&batch, r < 0 ? &later : err);
    return r < 0 ? r : finished;
}
