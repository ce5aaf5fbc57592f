#include "client/lib/gpu.h"

#include <strings.h>

#include "common/base/intern.h"

/* One stream of the trainer's on one GPU. */
struct source {
    CUstream stream;
    CUevent event;
    bool shareable;
    uint32_t number; /* in the message, or NO_INDEX */
    CUuuid uuid;
    CUipcEventHandle handle;
    Pb__GpuShards__Device message;
};

struct allocation {
    CUipcMemHandle handle;
    uint32_t source;
    Pb__GpuShards__Allocation message;
};

struct gpu_shards {
    bool may_share;
    VEC(struct source) sources;
    VEC(struct gpu_lane) lanes; /* one for each source; open if this process copies on it */
    uint32_t *own_lanes;
    struct intern bases;
    vec_u32 allocation_of; /* for each base; NO_INDEX if it could not be exported */
    VEC(struct allocation) allocations;
    vec_u64 words;
    Pb__GpuShards message;
};

struct pointer {
    CUcontext context;
    int ordinal;
    unsigned type, shareable;
};

static int inspect(CUdeviceptr address, struct pointer *pointer, CUdevice *device,
                   struct error *err) {
    CUpointer_attribute names[] = {
        CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE};
    void *answers[] = {&pointer->context, &pointer->ordinal, &pointer->type, &pointer->shareable};
    *pointer = (struct pointer){0};
    int r = CUDA_CALL(err, cuPointerGetAttributes, COUNT_OF(names), names, answers, address);
    if (r == 0 && pointer->type != CU_MEMORYTYPE_DEVICE)
        r = error_set(err, -EFAULT, "its address is not GPU memory");
    if (r == 0)
        r = CUDA_CALL(err, cuDeviceGet, device, pointer->ordinal);
    /* Pool and VMM memory belongs to no context. */
    if (r == 0 && !pointer->context)
        r = cuda_primary_context(*device, &pointer->context, err);
    return r;
}

/* In exclusive-process mode the worker could not get a context. */
static bool share_event(struct source *source, CUdevice device) {
    int mode;
    if (cuda.cuDeviceGetAttribute(&mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device) ||
        mode != CU_COMPUTEMODE_DEFAULT || cuda.cuDeviceGetUuid_v2(&source->uuid, device) ||
        cuda.cuEventCreate(&source->event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING))
        return false;
    return cuda.cuIpcGetEventHandle(&source->handle, source->event) == CUDA_SUCCESS;
}

/* The context is current. Returns the source's number. */
static int find_source(struct gpu_shards *gpu, CUcontext context, CUdevice device, CUstream stream,
                       struct error *err) {
    for (size_t i = 0; i < gpu->sources.count; i++)
        if (gpu->lanes.at[i].context == context && gpu->sources.at[i].stream == stream)
            return (int)i;
    if (!vec_push(&gpu->lanes, (struct gpu_lane){context, NULL}) ||
        !vec_push(&gpu->sources, (struct source){.stream = stream, .number = NO_INDEX}))
        return error_memory(err);
    struct source *source = vec_last(&gpu->sources);
    source->shareable = gpu->may_share && share_event(source, device);
    int r =
        source->event ? 0 : CUDA_CALL(err, cuEventCreate, &source->event, CU_EVENT_DISABLE_TIMING);
    if (r == 0)
        r = CUDA_CALL(err, cuEventRecord, source->event, stream);
    return r < 0 ? r : (int)gpu->sources.count - 1;
}

/* A handle names a whole allocation. Returns 1 if the shard has been handed over, or 0. */
static int share(struct gpu_shards *gpu, uint32_t source, size_t shard,
                 const struct shard_memory *memory, struct error *err) {
    CUdeviceptr base;
    size_t size;
    if (cuda.cuMemGetAddressRange(&base, &size, memory->address) != CUDA_SUCCESS)
        return 0;
    if (!shard_memory_within(memory, base, size))
        return error_set(err, -EFAULT, "it reaches outside its allocation");
    uint64_t key[] = {base, source};
    uint32_t index;
    int added = intern_add(&gpu->bases, (struct span){(uint8_t *)key, sizeof key}, &index);
    if (added > 0) {
        struct allocation allocation = {.source = source};
        bool exported = cuda.cuIpcGetMemHandle(&allocation.handle, base) == CUDA_SUCCESS;
        if (!vec_push(&gpu->allocation_of,
                      exported ? (uint32_t)gpu->allocations.count : NO_INDEX) ||
            (exported && !vec_push(&gpu->allocations, allocation)))
            added = -ENOMEM;
    }
    if (added < 0)
        return error_memory(err);
    if (gpu->allocation_of.at[index] == NO_INDEX)
        return 0;
    uint64_t head[GPU_SHARD_WORDS] = {[GPU_SHARD_NUMBER] = shard,
                                      [GPU_SHARD_ALLOCATION] = gpu->allocation_of.at[index],
                                      [GPU_SHARD_OFFSET] = memory->address - base,
                                      [GPU_SHARD_ELEMENT_SIZE] = memory->element_size,
                                      [GPU_SHARD_DIMS] = memory->dims};
    size_t dims = memory->dims;
    if (!vec_append(&gpu->words, head, COUNT_OF(head)) ||
        !vec_append(&gpu->words, memory->extent, dims) ||
        !vec_append(&gpu->words, memory->strides, dims))
        return error_memory(err);
    return 1;
}

static int add_shard(struct gpu_shards *gpu, size_t shard, const struct shard_memory *memory,
                     CUstream stream, struct error *err) {
    struct pointer pointer;
    CUdevice device = 0;
    int r = inspect(memory->address, &pointer, &device, err);
    if (r < 0 || (r = cuda_enter(pointer.context, err)) < 0)
        return r;
    int source = r = find_source(gpu, pointer.context, device, stream, err);
    if (source >= 0)
        r = pointer.shareable && gpu->sources.at[source].shareable
                ? share(gpu, (uint32_t)source, shard, memory, err)
                : 0;
    if (source >= 0 && r == 0) {
        gpu->own_lanes[shard] = (uint32_t)source;
        if (!gpu->lanes.at[source].stream)
            r = gpu_lane_open(&gpu->lanes.at[source], gpu->sources.at[source].event, err);
    }
    cuda_leave();
    return MIN(r, 0);
}

/* Lists only the GPUs with something to hand over: each costs the worker a context there. */
static bool build_message(struct gpu_shards *gpu) {
    Pb__GpuShards *message = &gpu->message;
    message->devices = new_array(gpu->sources.count, sizeof *message->devices);
    message->allocations = new_array(gpu->allocations.count, sizeof *message->allocations);
    if (!message->devices || !message->allocations)
        return false;
    for (size_t i = 0; i < gpu->allocations.count; i++) {
        struct allocation *allocation = &gpu->allocations.at[i];
        struct source *source = &gpu->sources.at[allocation->source];
        if (source->number == NO_INDEX) {
            source->number = (uint32_t)message->n_devices;
            pb__gpu_shards__device__init(message->devices[message->n_devices++] = &source->message);
            source->message.uuid = (ProtobufCBinaryData){sizeof(CUuuid), (uint8_t *)&source->uuid};
            source->message.event =
                (ProtobufCBinaryData){sizeof source->handle, (uint8_t *)&source->handle};
        }
        pb__gpu_shards__allocation__init(message->allocations[i] = &allocation->message);
        allocation->message.device = source->number;
        allocation->message.handle =
            (ProtobufCBinaryData){sizeof allocation->handle, (uint8_t *)&allocation->handle};
    }
    message->n_allocations = gpu->allocations.count;
    message->shards = gpu->words.at;
    message->n_shards = gpu->words.count;
    return true;
}

static int read_transport(bool *may_share, struct error *err) {
    const char *text = getenv("DCPD_GPU_TRANSPORT");
    *may_share = !text || !*text || strcasecmp(text, "auto") == 0;
    if (*may_share || strcasecmp(text, "copy") == 0)
        return 0;
    return error_set(err, -EINVAL, "DCPD_GPU_TRANSPORT is '%s', but must be auto or copy", text);
}

int gpu_shards_prepare(const dcp_state *state, bool same_node, struct gpu_shards **out,
                       struct error *err) {
    struct gpu_shards *gpu = *out = calloc(1, sizeof *gpu);
    if (!gpu || !(gpu->own_lanes = new_array(state->held.count, sizeof *gpu->own_lanes)))
        return error_memory(err);
    pb__gpu_shards__init(&gpu->message);
    int r = read_transport(&gpu->may_share, err);
    gpu->may_share &= same_node;
    if (r == 0)
        r = cuda_load(err);
    for (size_t shard = 0; r == 0 && shard < state->held.count; shard++) {
        struct shard_memory memory;
        gpu->own_lanes[shard] = NO_INDEX;
        if (state->held.at[shard].memory != DCP_CUDA || !state_shard_memory(state, shard, &memory))
            continue;
        r = add_shard(gpu, shard, &memory, state->held.at[shard].stream, err);
        if (r < 0)
            error_prefix(err, "'%s'",
                         show_name(&state->layout, state->layout.shards.at[shard].leaf).text);
    }
    return r < 0 || build_message(gpu) ? r : error_memory(err);
}

Pb__GpuShards *gpu_shards_message(struct gpu_shards *gpu) {
    return gpu && gpu->message.n_shards ? &gpu->message : NULL;
}

uint32_t gpu_shards_own_lane(const struct gpu_shards *gpu, size_t shard) {
    return gpu->own_lanes[shard];
}

const struct gpu_lane *gpu_shards_lanes(const struct gpu_shards *gpu) {
    return gpu->lanes.at;
}

void gpu_shards_free(struct gpu_shards *gpu) {
    if (!gpu)
        return;
    struct error ignored;
    for (size_t i = 0; i < gpu->sources.count; i++) {
        if (cuda_enter(gpu->lanes.at[i].context, &ignored) < 0)
            continue;
        gpu_lane_close(&gpu->lanes.at[i]);
        if (gpu->sources.at[i].event)
            cuda.cuEventDestroy(gpu->sources.at[i].event);
        cuda_leave();
    }
    vec_free(&gpu->sources);
    vec_free(&gpu->lanes);
    free(gpu->own_lanes);
    intern_free(&gpu->bases);
    vec_free(&gpu->allocation_of);
    vec_free(&gpu->allocations);
    vec_free(&gpu->words);
    free(gpu->message.devices);
    free(gpu->message.allocations);
    free(gpu);
}
