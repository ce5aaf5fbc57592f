#include "daemon/gpu/imports.h"

#include <poll.h>
#include <unistd.h>

#include "common/base/message.h"
#include "common/cuda/transport.h"
#include "common/net/frame.h"

enum {
    DESCRIPTOR_MS = 30000
};

static int malformed(struct error *err) {
    return error_set(err, -EBADMSG, "the description of the GPU shards is malformed");
}

static int open_device(struct imports *imports, const Pb__GpuShards__Device *message,
                       bool needs_existing_context, struct error *err) {
    CUipcEventHandle handle;
    if (message->event.len != sizeof handle)
        return malformed(err);
    memcpy(&handle, message->event.data, sizeof handle);
    CUdevice device = 0;
    CUcontext context;
    int r = cuda_find_device(from_binary(message->uuid), &device, err);
    if (r < 0)
        return r;
    if (needs_existing_context && !cuda_has_context(device))
        return decline_without_context(err);
    if (!vec_push(&imports->events, NULL) || !vec_reserve(&imports->queues, 1))
        return error_memory(err);
    if ((r = cuda_primary_context(device, &context, err)) < 0)
        return r;
    imports->queues.at[imports->queues.count++] =
        (struct gpu_queue){.context = context, .device = device};
    if ((r = cuda_enter(context, err)) < 0)
        return r;
    CUevent event;
    r = CUDA_CALL(err, cuIpcOpenEventHandle, &event, handle);
    if (r == 0)
        r = gpu_queue_open(vec_last(&imports->queues), *vec_last(&imports->events) = event, err);
    cuda_leave();
    return r;
}

static int open_handle(struct imported_allocation *opened, struct span given, struct error *err) {
    CUipcMemHandle handle;
    if (given.size != sizeof handle)
        return malformed(err);
    memcpy(&handle, given.data, sizeof handle);
    CUdeviceptr base, start;
    int r = CUDA_CALL(err, cuIpcOpenMemHandle, &base, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    if (r < 0)
        return r;
    opened->base = base;
    if ((r = CUDA_CALL(err, cuMemGetAddressRange, &start, &opened->size, base)) == 0)
        opened->size -= base - start;
    return r;
}

static int map_chunk(struct vmm_range *range, uint64_t size, int socket,
                     struct frame_reader *reader, struct error *err) {
    int descriptor = -1;
    if (socket >= 0 && frame_send_some(socket, span_of("?"), -1) == 1 &&
        poll(&(struct pollfd){socket, POLLIN, 0}, 1, DESCRIPTOR_MS) > 0 &&
        frame_receive(reader, socket) == 0)
        descriptor = frame_take_descriptor(reader);
    if (descriptor < 0)
        return error_set(err, -EIO, "the trainer gave no descriptor for a chunk");
    CUmemGenericAllocationHandle handle;
    int r = CUDA_CALL(err, cuMemImportFromShareableHandle, &handle, (void *)(intptr_t)descriptor,
                      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    close(descriptor);
    return r < 0 ? r : vmm_map_next(range, handle, size, err);
}

static int open_chunks(struct imported_allocation *opened, const Pb__GpuShards__Allocation *message,
                       CUdevice device, int socket, struct error *err) {
    for (size_t i = 0; i < message->n_chunks; i++)
        if (__builtin_add_overflow(opened->size, message->chunks[i], &opened->size))
            return malformed(err);
    struct frame_reader reader = {0};
    int r = vmm_reserve(&opened->chunks, opened->size, err);
    opened->base = opened->chunks.base;
    for (size_t i = 0; r == 0 && i < message->n_chunks; i++)
        r = map_chunk(&opened->chunks, message->chunks[i], socket, &reader, err);
    frame_reader_free(&reader);
    return r < 0 ? r : vmm_allow_access(&opened->chunks, device, err);
}

static int transport_error(const Pb__GpuShards__Allocation *message, struct error *err) {
    enum transport transport = message->n_chunks ? TRANSPORT_VMM : TRANSPORT_IPC;
    error_prefix(err, "through %s", transport_name(transport));
    return err->code = transport_code(transport);
}

static int check_probe(const struct imported_allocation *opened, uint64_t seed,
                       struct gpu_queue *queue, struct error *err) {
    struct probe_pattern expected, found = {0};
    probe_pattern_fill(&expected, seed);
    int r = opened->size < sizeof found ? malformed(err) : cuda_enter(queue->context, err);
    if (r < 0)
        return r;
    if ((r = gpu_queue_wait(queue, err)) == 0 &&
        (r = CUDA_CALL(err, cuMemcpyDtoHAsync, &found, opened->base, sizeof found,
                       queue->stream)) == 0)
        r = gpu_queue_wait(queue, err);
    cuda_leave();
    if (r == 0 && memcmp(&found, &expected, sizeof found) != 0)
        r = error_set(err, -EIO, "a known pattern arrived changed");
    return r;
}

int imports_check_probes(struct imports *imports, const Pb__GpuShards *message, struct error *err) {
    for (size_t i = 0; i < imports->allocations.count; i++) {
        const struct imported_allocation *opened = &imports->allocations.at[i];
        uint64_t seed = message->allocations[i]->probe;
        if (seed && check_probe(opened, seed, &imports->queues.at[opened->queue], err) < 0)
            return transport_error(message->allocations[i], err);
    }
    return 0;
}

static int open_allocation(struct imports *imports, const Pb__GpuShards__Allocation *message,
                           int socket, struct error *err) {
    if (message->device >= imports->queues.count)
        return malformed(err);
    if (!vec_push(&imports->allocations, (struct imported_allocation){.queue = message->device}))
        return error_memory(err);
    struct imported_allocation *opened = vec_last(&imports->allocations);
    const struct gpu_queue *queue = &imports->queues.at[message->device];
    int r = cuda_enter(queue->context, err);
    if (r < 0)
        return r;
    r = message->n_chunks ? open_chunks(opened, message, queue->device, socket, err)
                          : open_handle(opened, from_binary(message->handle), err);
    cuda_leave();
    return r < 0 ? transport_error(message, err) : 0;
}

static int read_shards(struct imports *imports, const Pb__GpuShards *message, struct error *err) {
    const uint64_t *words = message->shards;
    for (size_t left = message->n_shards; left;) {
        if (left < GPU_SHARD_WORDS)
            return malformed(err);
        uint64_t dims = words[GPU_SHARD_DIMS], size = words[GPU_SHARD_ELEMENT_SIZE];
        uint64_t offset = words[GPU_SHARD_OFFSET], used = GPU_SHARD_WORDS + 2 * dims;
        if (dims > MAX_DIMS || used > left || size == 0 || size > UINT8_MAX ||
            words[GPU_SHARD_ALLOCATION] >= imports->allocations.count ||
            (imports->shards.count &&
             words[GPU_SHARD_NUMBER] <= vec_last(&imports->shards)->number))
            return malformed(err);
        const struct imported_allocation *allocation =
            &imports->allocations.at[words[GPU_SHARD_ALLOCATION]];
        struct imported_shard shard = {
            words[GPU_SHARD_NUMBER],
            {allocation->base + offset,
             gpu_route(allocation->queue, (uint32_t)words[GPU_SHARD_ALLOCATION]), (unsigned)size,
             (unsigned)dims, words + GPU_SHARD_WORDS,
             (const int64_t *)words + GPU_SHARD_WORDS + dims}};
        if (!shard_memory_within(&shard.memory, allocation->base, allocation->size))
            return error_set(err, -EINVAL, "a GPU shard reaches outside its allocation");
        if (!vec_push(&imports->shards, shard))
            return error_memory(err);
        words += used;
        left -= used;
    }
    return 0;
}

int imports_open_devices(struct imports *imports, const Pb__GpuShards *message, struct error *err) {
    if (!message || !message->n_devices || message->n_devices > MAX_GPU_QUEUES ||
        !message->n_allocations || message->n_allocations >= NO_INDEX / MAX_GPU_QUEUES)
        return malformed(err);
    int r = cuda_load(err);
    for (size_t i = 0; r == 0 && i < message->n_devices; i++)
        r = open_device(imports, message->devices[i], message->needs_existing_context, err);
    return r;
}

int imports_open_memory(struct imports *imports, const Pb__GpuShards *message, int socket,
                        struct error *err) {
    int r = 0;
    for (size_t i = 0; r == 0 && i < message->n_allocations; i++)
        r = open_allocation(imports, message->allocations[i], socket, err);
    return r < 0 ? r : read_shards(imports, message, err);
}

static int compare_numbers(const void *left, const void *right) {
    return COMPARE(*(const uint64_t *)left, ((const struct imported_shard *)right)->number);
}

static int locate(void *context, uint64_t number, struct shard_memory *memory) {
    const struct imports *imports = context;
    size_t count = imports->shards.count;
    const struct imported_shard *shard =
        count ? bsearch(&number, imports->shards.at, count, sizeof *shard, compare_numbers) : NULL;
    if (shard)
        *memory = shard->memory;
    return shard != NULL;
}

int imports_find_regions(const struct imports *imports, const Pb__Transfer *transfer,
                         struct regions *regions, struct error *err) {
    return regions_build(regions, from_binary(transfer->pieces), transfer->stream_size, locate,
                         (void *)imports, err);
}

bool imports_close_memory(struct imports *imports) {
    bool healthy = true;
    struct error ignored;
    for (size_t i = 0; i < imports->allocations.count; i++) {
        struct imported_allocation *opened = &imports->allocations.at[i];
        if (!opened->base)
            continue;
        if (cuda_enter(imports->queues.at[opened->queue].context, &ignored) < 0) {
            healthy = false;
            continue;
        }
        healthy &= opened->chunks.base ? vmm_free(&opened->chunks)
                                       : cuda.cuIpcCloseMemHandle(opened->base) == CUDA_SUCCESS;
        cuda_leave();
    }
    vec_free(&imports->allocations);
    vec_free(&imports->shards);
    imports->leaked |= !healthy;
    return !imports->leaked;
}

bool imports_close(struct imports *imports) {
    bool healthy = true;
    struct error ignored;
    for (uint32_t queue = 0; queue < imports->queues.count; queue++) {
        if (cuda_enter(imports->queues.at[queue].context, &ignored) < 0) {
            healthy = false;
            continue;
        }
        healthy &= gpu_queue_close(&imports->queues.at[queue]);
        if (imports->events.at[queue])
            healthy &= cuda.cuEventDestroy(imports->events.at[queue]) == CUDA_SUCCESS;
        cuda_leave();
    }
    if (!healthy || !imports_close_memory(imports))
        return false;
    for (uint32_t queue = 0; !imports->keeps_contexts && queue < imports->queues.count; queue++)
        cuda_release_context(imports->queues.at[queue].device);
    vec_free(&imports->queues);
    vec_free(&imports->events);
    return true;
}
