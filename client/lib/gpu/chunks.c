#include "client/lib/gpu/chunks.h"

#include <unistd.h>

#include "common/net/frame.h"

/* Returns false for a chunk that has no descriptor, such as one with a fabric handle or one of a
 * pool. */
static bool find_chunk(CUdeviceptr address, struct chunk *chunk) {
    uint64_t types = 0;
    CUmemGenericAllocationHandle handle;
    if (cuda.cuPointerGetAttribute(&types, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, address) ||
        !(types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) ||
        cuda.cuPointerGetAttribute(&chunk->base, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, address) ||
        cuda.cuPointerGetAttribute(&chunk->size, CU_POINTER_ATTRIBUTE_MAPPING_SIZE, address) ||
        address - chunk->base >= chunk->size ||
        cuda.cuMemRetainAllocationHandle(&handle, (void *)(uintptr_t)address))
        return false;
    cuda.cuMemRelease(handle);
    return true;
}

int share_vmm(struct gpu_shards *gpu, uint32_t source, CUdeviceptr low, CUdeviceptr high,
              uint64_t probe, struct error *err) {
    while (low < high) {
        struct chunk chunk = gpu->chunks.count ? *vec_last(&gpu->chunks) : (struct chunk){0};
        if (chunk.source != source || low - chunk.base >= chunk.size) {
            chunk = (struct chunk){.source = source, .probe = probe};
            if (!find_chunk(low, &chunk))
                return 0;
            uint64_t key[] = {chunk.base, source};
            int added =
                intern_add(&gpu->chunk_keys, (struct span){(uint8_t *)key, sizeof key}, NULL);
            if (added < 0 || (added && !vec_push(&gpu->chunks, chunk)))
                return error_memory(err);
        }
        low = chunk.base + chunk.size;
    }
    return 1;
}

/* Returns the chunk's descriptor, or -1. The descriptor keeps the memory alive until it is
 * closed. */
static int export_chunk(const struct gpu_shards *gpu, const struct chunk *chunk) {
    struct error err;
    CUmemGenericAllocationHandle handle;
    int descriptor = -1;
    if (cuda_enter(gpu->queues.at[chunk->source].context, &err) < 0)
        return -1;
    if (!cuda.cuMemRetainAllocationHandle(&handle, (void *)(uintptr_t)chunk->base)) {
        if (cuda.cuMemExportToShareableHandle(&descriptor, handle,
                                              CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0))
            descriptor = -1;
        cuda.cuMemRelease(handle);
    }
    cuda_leave();
    return descriptor;
}

void *chunks_serve(void *argument) {
    const struct gpu_shards *gpu = argument;
    uint8_t byte;
    /* The index wraps around, because the worker opens all chunks again after a trial. */
    for (size_t i = 0; read(gpu->sockets[0], &byte, 1) == 1; i = (i + 1) % gpu->chunks.count) {
        int descriptor = export_chunk(gpu, &gpu->chunks.at[i]);
        frame_send_some(gpu->sockets[0], (struct span){&byte, 1}, descriptor);
        if (descriptor >= 0)
            close(descriptor);
    }
    return NULL;
}

static int compare_chunks(const void *left, const void *right) {
    const struct chunk *a = left, *b = right;
    return a->source != b->source ? COMPARE(a->source, b->source) : COMPARE(a->base, b->base);
}

int chunks_finish(struct gpu_shards *gpu, struct error *err) {
    size_t count = gpu->chunks.count;
    if (!count)
        return 0;
    qsort(gpu->chunks.at, count, sizeof *gpu->chunks.at, compare_chunks);
    if (!vec_reserve(&gpu->chunk_sizes, count))
        return error_memory(err);
    for (size_t i = 0; i < count; i++) {
        const struct chunk *chunk = &gpu->chunks.at[i], *before = chunk - (i > 0);
        if (i == 0 || before->source != chunk->source || before->probe || chunk->probe ||
            before->base + before->size != chunk->base) {
            struct allocation next = {chunk->source, chunk->base,
                                      .message = PB__GPU_SHARDS__ALLOCATION__INIT};
            next.message.chunks = gpu->chunk_sizes.at + i;
            next.message.probe = chunk->probe;
            if (!vec_push(&gpu->allocations, next))
                return error_memory(err);
        }
        gpu->chunk_sizes.at[gpu->chunk_sizes.count++] = chunk->size;
        vec_last(&gpu->allocations)->message.n_chunks++;
    }
    return 0;
}
