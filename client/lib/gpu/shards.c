#include "client/lib/gpu/shards.h"

#include <strings.h>

#include "client/lib/gpu/chunks.h"
#include "client/lib/gpu/fd_channel.h"
#include "client/lib/gpu/message.h"
#include "client/lib/gpu/probe.h"
#include "client/lib/gpu/samples.h"
#include "client/lib/state/wire.h"
#include "common/base/message.h"

#define FORCED "DCPD_GPU_TRANSPORT says so"

struct pointer {
    CUcontext context;
    int ordinal;
    unsigned type, legacy;
    CUdeviceptr base;
    size_t size;
};

static int query_pointer(CUdeviceptr address, struct pointer *pointer, CUdevice *device,
                         struct error *err) {
    CUpointer_attribute names[] = {
        CU_POINTER_ATTRIBUTE_CONTEXT,          CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,      CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void *answers[] = {&pointer->context, &pointer->ordinal, &pointer->type,
                       &pointer->legacy,  &pointer->base,    &pointer->size};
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

static void note_copied(struct gpu_shards *gpu, const char *reason) {
    gpu->why_copied = gpu->why_copied ? gpu->why_copied : reason;
}

/* Gives the source an event that the worker can wait for. Returns NULL, or why the source cannot be
 * shared. */
static const char *share_event(struct gpu_shards *gpu, struct source *source, CUdevice device) {
    if (gpu->choice->remote)
        return "the daemon is reached over TCP";
    if (gpu->forced == TRANSPORT_COPY)
        return FORCED;
    int mode;
    if (!cuda.cuDeviceGetAttribute(&mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device) &&
        mode != CU_COMPUTEMODE_DEFAULT)
        return "the GPU's compute mode admits no second process";
    const char *reason = gpu->forced == TRANSPORTS
                             ? choice_rules_out_worker(gpu->choice, device, gpu->total_bytes)
                             : NULL;
    if (reason)
        return reason;
    if (cuda.cuDeviceGetUuid_v2(&source->uuid, device) ||
        cuda.cuEventCreate(&source->event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING) ||
        cuda.cuIpcGetEventHandle(&source->handle, source->event))
        return "the driver shares no events";
    return NULL;
}

/* Returns the number of the source, which is added if it is new. The context is current. */
static int find_source(struct gpu_shards *gpu, CUcontext context, CUdevice device, CUstream stream,
                       struct error *err) {
    for (size_t i = 0; i < gpu->sources.count; i++)
        if (gpu->queues.at[i].context == context && gpu->sources.at[i].stream == stream)
            return (int)i;
    if (gpu->sources.count == MAX_GPU_QUEUES || device < 0 || device >= MAX_GPU_QUEUES)
        return error_set(err, -E2BIG, "a state may use at most %d GPUs and streams",
                         MAX_GPU_QUEUES);
    if (!vec_reserve(&gpu->sources, 1) ||
        !vec_push(&gpu->queues, ((struct gpu_queue){.context = context, .device = device})))
        return error_memory(err);
    struct source *source = &gpu->sources.at[gpu->sources.count++];
    *source = (struct source){.stream = stream, .number = NO_INDEX};
    const char *unshared = share_event(gpu, source, device);
    source->shareable = !unshared;
    note_copied(gpu, unshared);
    int r =
        source->event ? 0 : CUDA_CALL(err, cuEventCreate, &source->event, CU_EVENT_DISABLE_TIMING);
    return r < 0 ? r : (int)gpu->sources.count - 1;
}

static bool may_try(struct gpu_shards *gpu, uint32_t source, enum transport transport) {
    if (!gpu->sources.at[source].shareable)
        return false;
    if (gpu->forced != TRANSPORTS)
        return gpu->forced == transport;
    bool fails =
        gpu->choice->transport_status[gpu->queues.at[source].device][transport] == TRANSPORT_FAILS;
    note_copied(gpu, fails ? gpu->choice->fault.message : NULL);
    return !fails;
}

/* Returns the number of the range, which is added if it is new. The context is current. */
static int find_range(struct gpu_shards *gpu, uint32_t source, const struct pointer *pointer,
                      CUdeviceptr address, struct error *err) {
    struct range range = {source, pointer->legacy ? TRANSPORT_IPC : TRANSPORT_VMM, pointer->base,
                          pointer->size, (uint32_t)gpu->allocations.count};
    /* A legacy IPC handle always stands for a whole allocation. */
    if (pointer->legacy &&
        cuda.cuMemGetAddressRange(&range.base, &range.size, address) != CUDA_SUCCESS)
        range.transport = TRANSPORT_COPY;
    uint64_t key[] = {range.size ? range.base : address, source};
    uint32_t number;
    int added = intern_add(&gpu->range_keys, (struct span){(uint8_t *)key, sizeof key}, &number);
    if (added <= 0)
        return added < 0 ? error_memory(err) : (int)number;

    int shared = range.transport != TRANSPORT_COPY && may_try(gpu, source, range.transport);
    if (shared && range.transport == TRANSPORT_IPC &&
        (shared = share_ipc(gpu, source, range.base, 0, err)) < 0)
        return shared;
    range.transport = shared ? range.transport : TRANSPORT_COPY;
    return vec_push(&gpu->ranges, range) ? (int)number : error_memory(err);
}

/* Returns the shard's transport. The context is current. */
static int choose_transport(struct gpu_shards *gpu, const struct range *range,
                            const struct shard_memory *memory, struct error *err) {
    uint64_t low, high;
    if (!shard_memory_bounds(memory, &low, &high) ||
        (range->transport == TRANSPORT_IPC &&
         !shard_memory_within(memory, range->base, range->size)))
        return error_set(err, -EFAULT, "it reaches outside its allocation");
    int shared = range->transport == TRANSPORT_VMM
                     ? share_vmm(gpu, range->source, low, high, 0, err)
                     : range->transport == TRANSPORT_IPC;
    if (shared == 0 && gpu->forced < TRANSPORT_COPY)
        return error_set(err, -ENOTSUP,
                         "its memory cannot be shared as DCPD_GPU_TRANSPORT=%s demands; unset that",
                         transport_name(gpu->forced));
    note_copied(gpu, shared ? NULL : "the driver cannot share that kind of memory");
    return shared < 0 ? shared : shared ? (int)range->transport : TRANSPORT_COPY;
}

static int add_shard(struct gpu_shards *gpu, size_t shard, const struct shard_memory *memory,
                     struct error *err) {
    struct pointer pointer;
    CUdevice device = 0;
    int r = query_pointer(memory->address, &pointer, &device, err);
    if (r < 0 || (r = cuda_enter(pointer.context, err)) < 0)
        return r;
    int source = find_source(gpu, pointer.context, device, gpu->state->held.at[shard].stream, err);
    int range =
        source < 0 ? source : find_range(gpu, (uint32_t)source, &pointer, memory->address, err);
    int transport = range < 0 ? range : choose_transport(gpu, &gpu->ranges.at[range], memory, err);
    cuda_leave();
    if (transport < 0)
        return transport;
    gpu->shards[shard] = (struct routed){(uint32_t)range, (enum transport)transport};
    gpu->sources.at[source].uses[transport] = true;
    gpu->bytes[transport] += layout_shard_bytes(&gpu->state->layout, shard);
    return 0;
}

/* Records the source's event. The probes are written before the event, so that they test the event
 * too. A probe for which there is no memory is left to a later call. */
static int finish_source(struct gpu_shards *gpu, uint32_t number, struct change_check *change_check,
                         struct error *err) {
    struct source *source = &gpu->sources.at[number];
    struct gpu_queue *queue = &gpu->queues.at[number];
    int r = cuda_enter(queue->context, err);
    if (r < 0)
        return r;
    for (enum transport transport = 0; r >= 0 && transport < TRANSPORT_COPY; transport++)
        if (source->uses[transport] &&
            gpu->choice->transport_status[queue->device][transport] != TRANSPORT_WORKS)
            source->uses[transport] = (r = share_probe(gpu, number, transport, err)) > 0;
    if (r >= 0 && change_check) {
        gpu->sampled = true;
        r = queue_change_samples(gpu, number, change_check, err);
    }
    if (r >= 0)
        r = CUDA_CALL(err, cuEventRecord, source->event, source->stream);
    if (r < 0 && change_check)
        cuda.cuStreamSynchronize(source->stream);
    if (r == 0 && source->uses[TRANSPORT_COPY])
        r = gpu_queue_open(queue, source->event, err);
    cuda_leave();
    return r;
}

static int read_transport(enum transport *forced, struct error *err) {
    const char *text = getenv("DCPD_GPU_TRANSPORT");
    for (*forced = 0; *forced < TRANSPORTS; ++*forced)
        if (text && strcasecmp(text, transport_name(*forced)) == 0)
            return 0;
    if (!text || !*text || strcasecmp(text, "auto") == 0)
        return 0;
    return error_set(err, -EINVAL, "DCPD_GPU_TRANSPORT is '%s', but must be auto, ipc, vmm or copy",
                     text);
}

int gpu_shards_prepare(const dcp_state *state, struct gpu_choice *choice, bool for_load,
                       struct change_check *change_check, struct gpu_shards **out,
                       struct error *err) {
    struct gpu_shards *gpu = *out = malloc(sizeof *gpu);
    if (!gpu)
        return error_memory(err);
    *gpu = (struct gpu_shards){.state = state,
                               .choice = choice,
                               .shards = new_array(state->held.count, sizeof *gpu->shards),
                               .sockets = {-1, -1},
                               .message = PB__GPU_SHARDS__INIT};
    int r = gpu->shards ? read_transport(&gpu->forced, err) : error_memory(err);
    if (r == 0)
        r = cuda_load(err);
    for (size_t shard = 0; shard < state->held.count; shard++)
        if (state->held.at[shard].memory == DCP_CUDA)
            gpu->total_bytes += layout_shard_bytes(&state->layout, shard);
    for (size_t shard = 0; r == 0 && shard < state->held.count; shard++) {
        struct shard_memory memory;
        gpu->shards[shard].range = NO_INDEX;
        if (state->held.at[shard].memory != DCP_CUDA || !state_shard_memory(state, shard, &memory))
            continue;
        if ((r = add_shard(gpu, shard, &memory, err)) < 0)
            error_prefix(err, "'%s'",
                         show_name(&state->layout, state->layout.shards.at[shard].leaf).text);
    }
    for (uint32_t i = 0; r == 0 && i < gpu->sources.count; i++)
        r = finish_source(gpu, i, change_check, err);
    if (r == 0 && gpu->queues.count) {
        choice->context = gpu->queues.at->context;
        choice->device = gpu->queues.at->device;
    }
    return r < 0 ? r : message_build(gpu, for_load, err);
}

Pb__GpuShards *gpu_shards_message(struct gpu_shards *gpu) {
    return gpu && gpu->message.n_shards ? &gpu->message : NULL;
}

uint64_t *gpu_shards_bytes(struct gpu_shards *gpu) {
    return gpu->bytes;
}

const char *gpu_shards_reason(const struct gpu_shards *gpu) {
    return gpu->why_copied             ? gpu->why_copied
           : gpu->forced != TRANSPORTS ? FORCED
           : gpu->message.relay != PB__GPU_SHARDS__RELAY__OFF
               ? "DCPD_NCCL asks for the CUDA worker"
               : "opening and closing its handles takes under a tenth of the copy's time";
}

static int copy_in_this_process(struct gpu_shards *gpu, const Pb__Failure *refusal,
                                struct error *err) {
    int r = error_from_message(refusal, err);
    if (gpu->forced != TRANSPORTS) {
        error_prefix(err, "DCPD_GPU_TRANSPORT=%s does not work here; unset it",
                     transport_name(gpu->forced));
        return r;
    }
    for (size_t shard = 0; shard < gpu->state->held.count; shard++)
        gpu->shards[shard].transport = TRANSPORT_COPY;
    r = 0;
    for (size_t i = 0; r == 0 && i < gpu->sources.count; i++) {
        struct gpu_queue *queue = &gpu->queues.at[i];
        if (!queue->stream && (r = cuda_enter(queue->context, err)) == 0) {
            r = gpu_queue_open(queue, gpu->sources.at[i].event, err);
            cuda_leave();
        }
    }
    return r;
}

/* Whether the refusal shows that this transport does not work. The death of a worker (-ESRCH) does
 * not, since the next worker may succeed. */
static bool rules_out(const Pb__Failure *refusal, enum transport transport) {
    enum transport other = transport == TRANSPORT_IPC ? TRANSPORT_VMM : TRANSPORT_IPC;
    return refusal->code != -ESRCH && refusal->code != transport_code(other);
}

static void record_decision(struct gpu_shards *gpu, const Pb__Failure *refusal) {
    struct gpu_choice *choice = gpu->choice;
    if (refusal && refusal->code == DECLINED_AS_SLOWER) {
        error_from_message(refusal, &choice->slower);
        choice->slower_at_bytes = gpu->total_bytes;
        choice->bytes_per_handle = 0;
    }
    if (refusal && transport_was_declined(refusal->code))
        return;
    if (refusal) {
        error_from_message(refusal, &choice->fault);
    } else if (gpu->message.decline_if_slow) {
        choice->slower_at_bytes = 0;
        choice->bytes_per_handle = MAX(gpu->total_bytes / gpu->handles, 1);
    }
    for (size_t i = 0; i < gpu->sources.count; i++)
        for (enum transport transport = 0; transport < TRANSPORT_COPY; transport++)
            if (gpu->sources.at[i].uses[transport] && (!refusal || rules_out(refusal, transport)))
                choice->transport_status[gpu->queues.at[i].device][transport] =
                    refusal ? TRANSPORT_FAILS : TRANSPORT_WORKS;
}

int gpu_shards_apply_decision(struct gpu_shards *gpu, const Pb__Failure *refusal,
                              struct error *err) {
    if (!gpu_shards_message(gpu))
        return 0;
    record_decision(gpu, refusal);
    return refusal ? copy_in_this_process(gpu, refusal, err) : 0;
}

uint32_t gpu_shards_own_route(const struct gpu_shards *gpu, size_t shard) {
    struct routed routed = gpu->shards[shard];
    if (routed.range == NO_INDEX || routed.transport != TRANSPORT_COPY)
        return NO_INDEX;
    return gpu_route(gpu->ranges.at[routed.range].source, routed.range);
}

struct gpu_queue *gpu_shards_queues(const struct gpu_shards *gpu, size_t *count) {
    *count = gpu->queues.count;
    return gpu->queues.at;
}

void gpu_shards_free(struct gpu_shards *gpu) {
    if (!gpu)
        return;
    fd_channel_close(gpu);
    struct error ignored;
    for (size_t i = 0; i < gpu->sources.count; i++) {
        if (cuda_enter(gpu->queues.at[i].context, &ignored) < 0)
            continue;
        gpu_queue_close(&gpu->queues.at[i]);
        free_probes(&gpu->sources.at[i]);
        /* A save that failed early may still have copies of samples queued. */
        if (gpu->sources.at[i].event && gpu->sampled)
            cuda.cuEventSynchronize(gpu->sources.at[i].event);
        if (gpu->sources.at[i].event)
            cuda.cuEventDestroy(gpu->sources.at[i].event);
        cuda_leave();
    }
    vec_free(&gpu->sources);
    vec_free(&gpu->queues);
    intern_free(&gpu->range_keys);
    vec_free(&gpu->ranges);
    free(gpu->shards);
    intern_free(&gpu->chunk_keys);
    vec_free(&gpu->chunks);
    vec_free(&gpu->chunk_sizes);
    vec_free(&gpu->allocations);
    vec_free(&gpu->words);
    free(gpu->message.devices);
    free(gpu->message.allocations);
    free(gpu);
}
