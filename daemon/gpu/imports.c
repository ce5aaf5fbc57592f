#include "daemon/gpu/imports.h"

#include "proto/message.h"

static int malformed(struct error *err) {
    return error_set(err, -EBADMSG, "the description of the GPU shards is malformed");
}

/* Ordinals differ between processes. */
static int find_device(ProtobufCBinaryData uuid, CUdevice *device, struct error *err) {
    int count = 0, r = CUDA_CALL(err, cuDeviceGetCount, &count);
    for (int ordinal = 0; r == 0 && ordinal < count; ordinal++) {
        CUuuid found;
        if ((r = CUDA_CALL(err, cuDeviceGet, device, ordinal)) == 0 &&
            (r = CUDA_CALL(err, cuDeviceGetUuid_v2, &found, *device)) == 0 &&
            span_equal(from_binary(uuid), (struct span){(uint8_t *)&found, sizeof found}))
            return 0;
    }
    return r < 0 ? r : error_set(err, -ENODEV, "dcpd cannot see the trainer's GPU");
}

static int open_device(struct imports *imports, const Pb__GpuShards__Device *message,
                       struct error *err) {
    CUipcEventHandle handle;
    if (message->event.len != sizeof handle)
        return malformed(err);
    memcpy(&handle, message->event.data, sizeof handle);
    CUdevice device = 0;
    CUcontext context;
    int r = find_device(message->uuid, &device, err);
    if (r < 0 || (r = cuda_primary_context(device, &context, err)) < 0)
        return r;
    if (!vec_push(&imports->events, NULL) ||
        !vec_push(&imports->lanes, (struct gpu_lane){context, NULL}))
        return error_memory(err);
    if ((r = cuda_enter(context, err)) < 0)
        return r;
    CUevent event;
    r = CUDA_CALL(err, cuIpcOpenEventHandle, &event, handle);
    if (r == 0)
        r = gpu_lane_open(vec_last(&imports->lanes), *vec_last(&imports->events) = event, err);
    cuda_leave();
    return r;
}

static int open_allocation(struct imports *imports, const Pb__GpuShards__Allocation *message,
                           struct error *err) {
    CUipcMemHandle handle;
    if (message->handle.len != sizeof handle || message->device >= imports->lanes.count)
        return malformed(err);
    memcpy(&handle, message->handle.data, sizeof handle);
    if (!vec_reserve(&imports->allocations, 1))
        return error_memory(err);
    int r = cuda_enter(imports->lanes.at[message->device].context, err);
    if (r < 0)
        return r;
    CUdeviceptr base, start;
    r = CUDA_CALL(err, cuIpcOpenMemHandle, &base, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    if (r == 0) {
        struct imported_allocation *opened = &imports->allocations.at[imports->allocations.count++];
        *opened = (struct imported_allocation){message->device, base, 0};
        r = CUDA_CALL(err, cuMemGetAddressRange, &start, &opened->size, base);
        if (r == 0)
            opened->size -= base - start;
    }
    cuda_leave();
    return r;
}

struct gpu_shard {
    uint64_t number;
    struct shard_memory memory;
};

typedef VEC(struct gpu_shard) vec_gpu_shards;

static int read_shards(const struct imports *imports, const Pb__GpuShards *message,
                       vec_gpu_shards *shards, struct error *err) {
    const uint64_t *words = message->shards;
    for (size_t left = message->n_shards; left;) {
        if (left < GPU_SHARD_WORDS)
            return malformed(err);
        uint64_t dims = words[GPU_SHARD_DIMS], size = words[GPU_SHARD_ELEMENT_SIZE];
        uint64_t offset = words[GPU_SHARD_OFFSET], used = GPU_SHARD_WORDS + 2 * dims;
        if (dims > MAX_DIMS || used > left || size == 0 || size > UINT8_MAX ||
            words[GPU_SHARD_ALLOCATION] >= imports->allocations.count ||
            (shards->count && words[GPU_SHARD_NUMBER] <= vec_last(shards)->number))
            return malformed(err);
        const struct imported_allocation *allocation =
            &imports->allocations.at[words[GPU_SHARD_ALLOCATION]];
        struct gpu_shard shard = {words[GPU_SHARD_NUMBER],
                                  {allocation->base + offset, allocation->lane, (unsigned)size,
                                   (unsigned)dims, words + GPU_SHARD_WORDS,
                                   (const int64_t *)words + GPU_SHARD_WORDS + dims}};
        if (!shard_memory_within(&shard.memory, allocation->base, allocation->size))
            return error_set(err, -EINVAL, "a GPU shard reaches outside its allocation");
        if (!vec_push(shards, shard))
            return error_memory(err);
        words += used;
        left -= used;
    }
    return 0;
}

static int compare_numbers(const void *left, const void *right) {
    return COMPARE(*(const uint64_t *)left, ((const struct gpu_shard *)right)->number);
}

static int locate(void *context, uint64_t number, struct shard_memory *memory) {
    const vec_gpu_shards *shards = context;
    const struct gpu_shard *shard =
        shards->count ? bsearch(&number, shards->at, shards->count, sizeof *shard, compare_numbers)
                      : NULL;
    if (shard)
        *memory = shard->memory;
    return shard != NULL;
}

int imports_open(struct imports *imports, const Pb__Transfer *transfer, struct error *err) {
    const Pb__GpuShards *message = transfer->gpu;
    if (!message || !message->n_devices)
        return malformed(err);
    int r = cuda_load(err);
    for (size_t i = 0; r == 0 && i < message->n_devices; i++)
        r = open_device(imports, message->devices[i], err);
    for (size_t i = 0; r == 0 && i < message->n_allocations; i++)
        r = open_allocation(imports, message->allocations[i], err);
    if (r < 0) {
        error_prefix(err, "opening the trainer's GPU memory (DCPD_GPU_TRANSPORT=copy avoids that)");
        return r;
    }
    vec_gpu_shards shards = {0};
    r = read_shards(imports, message, &shards, err);
    if (r == 0)
        r = regions_build(&imports->regions, from_binary(transfer->pieces), transfer->stream_size,
                          locate, &shards, err);
    vec_free(&shards);
    return r;
}

bool imports_close(struct imports *imports) {
    bool healthy = true;
    struct error ignored;
    for (uint32_t lane = 0; lane < imports->lanes.count; lane++) {
        if (cuda_enter(imports->lanes.at[lane].context, &ignored) < 0) {
            healthy = false;
            continue;
        }
        healthy &= gpu_lane_close(&imports->lanes.at[lane]);
        if (imports->events.at[lane])
            healthy &= cuda.cuEventDestroy(imports->events.at[lane]) == CUDA_SUCCESS;
        for (size_t i = 0; i < imports->allocations.count; i++)
            if (imports->allocations.at[i].lane == lane)
                healthy &=
                    cuda.cuIpcCloseMemHandle(imports->allocations.at[i].base) == CUDA_SUCCESS;
        cuda_leave();
    }
    vec_free(&imports->lanes);
    vec_free(&imports->events);
    vec_free(&imports->allocations);
    regions_free(&imports->regions);
    return healthy;
}
