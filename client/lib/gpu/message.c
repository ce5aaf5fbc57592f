#include "client/lib/gpu/message.h"

#include <dlfcn.h>
#include <link.h>
#include <strings.h>

#include "client/lib/gpu/chunks.h"
#include "client/lib/gpu/fd_channel.h"
#include "client/lib/state/wire.h"
#include "common/base/message.h"

int share_ipc(struct gpu_shards *gpu, uint32_t source, CUdeviceptr base, uint64_t probe,
              struct error *err) {
    struct allocation allocation = {source, base, .message = PB__GPU_SHARDS__ALLOCATION__INIT};
    allocation.message.probe = probe;
    if (cuda.cuIpcGetMemHandle(&allocation.handle, base) != CUDA_SUCCESS)
        return 0;
    return vec_push(&gpu->allocations, allocation) ? 1 : error_memory(err);
}

/* Returns the allocation of VMM chunks that holds the address. Those allocations come last, from
 * `low` on, and are sorted by source and address. */
static size_t find_chunk_allocation(const struct gpu_shards *gpu, size_t low, uint32_t source,
                                    CUdeviceptr address) {
    for (size_t high = gpu->allocations.count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        const struct allocation *at = &gpu->allocations.at[middle];
        *((at->source != source ? at->source < source : at->base <= address) ? &low : &high) =
            middle;
    }
    return low;
}

static bool add_shards(struct gpu_shards *gpu, size_t first_chunk_allocation) {
    for (size_t shard = 0; shard < gpu->state->held.count; shard++) {
        struct routed routed = gpu->shards[shard];
        struct shard_memory memory;
        if (routed.range == NO_INDEX || routed.transport == TRANSPORT_COPY ||
            !state_shard_memory(gpu->state, shard, &memory))
            continue;
        const struct range *range = &gpu->ranges.at[routed.range];
        size_t allocation =
            routed.transport == TRANSPORT_IPC
                ? range->allocation
                : find_chunk_allocation(gpu, first_chunk_allocation, range->source, memory.address);
        uint64_t head[GPU_SHARD_WORDS] = {[GPU_SHARD_NUMBER] = shard,
                                          [GPU_SHARD_ALLOCATION] = allocation,
                                          [GPU_SHARD_OFFSET] =
                                              memory.address - gpu->allocations.at[allocation].base,
                                          [GPU_SHARD_ELEMENT_SIZE] = memory.element_size,
                                          [GPU_SHARD_DIMS] = memory.dims};
        size_t dims = memory.dims;
        if (!vec_append(&gpu->words, head, COUNT_OF(head)) ||
            !vec_append(&gpu->words, memory.extent, dims) ||
            !vec_append(&gpu->words, memory.strides, dims))
            return false;
    }
    gpu->message.shards = gpu->words.at;
    gpu->message.n_shards = gpu->words.count;
    return true;
}

/* Lists only the GPUs that have shared memory, since each listed GPU costs the worker a context. */
static bool add_allocations(struct gpu_shards *gpu) {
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
        message->allocations[message->n_allocations++] = &allocation->message;
        allocation->message.device = source->number;
        if (!allocation->message.n_chunks)
            allocation->message.handle =
                (ProtobufCBinaryData){sizeof allocation->handle, (uint8_t *)&allocation->handle};
    }
    return true;
}

/* Returns the path of the NCCL that the trainer has loaded. The worker's loader would not find a
 * copy that pip has installed. */
static struct span own_nccl(void) {
    struct link_map *found = NULL;
    void *library = dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD);
    if (library && dlinfo(library, RTLD_DI_LINKMAP, &found) != 0)
        found = NULL;
    if (library)
        dlclose(library);
    return span_of(found ? found->l_name : "");
}

static int add_relay(Pb__GpuShards *message, struct error *err) {
    static const char *const modes[] = {[PB__GPU_SHARDS__RELAY__AUTO] = "auto",
                                        [PB__GPU_SHARDS__RELAY__ON] = "on",
                                        [PB__GPU_SHARDS__RELAY__OFF] = "off"};
    const char *text = getenv("DCPD_NCCL");
    const char *library = getenv("DCPD_NCCL_LIBRARY");
    message->nccl_library = to_binary(library && *library ? span_of(library) : own_nccl());
    for (message->relay = 0; (size_t)message->relay < COUNT_OF(modes); message->relay++)
        if (!text || !*text || strcasecmp(text, modes[message->relay]) == 0)
            return 0;
    return error_set(err, -EINVAL, "DCPD_NCCL is '%s', but must be auto, on or off", text);
}

int message_build(struct gpu_shards *gpu, bool for_load, struct error *err) {
    size_t first_chunk_allocation = gpu->allocations.count;
    int r = chunks_finish(gpu, err);
    if (r == 0 && (!add_shards(gpu, first_chunk_allocation) || !add_allocations(gpu)))
        r = error_memory(err);
    gpu->message.has_socket = gpu->message.n_shards > 0;
    if (r == 0 && gpu->message.has_socket)
        r = fd_channel_open(gpu, err);
    if (r == 0 && for_load)
        r = add_relay(&gpu->message, err);
    gpu->handles = MAX(first_chunk_allocation + gpu->chunks.count, 1);
    if (gpu->forced == TRANSPORTS && gpu->message.relay == PB__GPU_SHARDS__RELAY__OFF) {
        gpu->message.decline_if_slow =
            choice_needs_trial(gpu->choice, gpu->total_bytes, gpu->handles);
        /* A load comes before training has reached its peak, when a GPU only seems to have memory
         * to spare for a new context. */
        gpu->message.needs_existing_context = for_load;
    }
    return r;
}
