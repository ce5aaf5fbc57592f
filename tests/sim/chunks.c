/* Virtual memory management: chunks, their descriptors, and their mappings. */
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/sim/sim.h"

enum {
    GRANULARITY = 2 << 20
};

struct chunk {
    int descriptor;
    size_t size;
    CUmemAllocationHandleType types;
    bool imported;
    atomic_uint references;
};

struct mapped {
    uintptr_t address;
    struct chunk *chunk;
    bool accessible;
    TAILQ_ENTRY(mapped) link;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, mapped) mappings = TAILQ_HEAD_INITIALIZER(mappings);

static struct mapped *find(uintptr_t address) {
    struct mapped *mapped;
    pthread_mutex_lock(&mutex);
    TAILQ_FOREACH(mapped, &mappings, link)
        if (address - mapped->address < mapped->chunk->size)
            break;
    pthread_mutex_unlock(&mutex);
    return mapped;
}

bool chunks_cover(uintptr_t address, size_t size) {
    for (uintptr_t end = address + size; address < end;) {
        const struct mapped *mapped = find(address);
        if (!mapped || !mapped->accessible)
            return false;
        address = mapped->address + mapped->chunk->size;
    }
    return true;
}

static CUmemGenericAllocationHandle chunk_new(struct chunk fields) {
    struct chunk *chunk = malloc(sizeof *chunk);
    if (!chunk)
        abort();
    *chunk = fields;
    chunk->references = 1;
    return (uintptr_t)chunk;
}

static void unref(struct chunk *chunk) {
    if (--chunk->references)
        return;
    if (chunk->imported)
        trace("close");
    close(chunk->descriptor);
    free(chunk);
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *kind,
                                       CUmemAllocationGranularity_flags which) {
    (void)kind;
    (void)which;
    ADMIT(false);
    *size = GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *kind, unsigned long long flags) {
    ADMIT(false);
    if (flags || size % GRANULARITY || kind->type != CU_MEM_ALLOCATION_TYPE_PINNED)
        return CUDA_ERROR_INVALID_VALUE;
    uint64_t id;
    *handle = chunk_new(
        (struct chunk){share_create(size, &id), size, kind->requestedHandleTypes, false, 0});
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    unref((struct chunk *)(uintptr_t)handle);
    ADMIT(false);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    ADMIT(false);
    struct mapped *mapped = find((uintptr_t)address);
    if (!mapped)
        return CUDA_ERROR_INVALID_VALUE;
    mapped->chunk->references++;
    *handle = (uintptr_t)mapped->chunk;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    ADMIT(false);
    const struct chunk *chunk = (struct chunk *)(uintptr_t)handle;
    if (flags || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || !(chunk->types & type))
        return CUDA_ERROR_INVALID_VALUE;
    *(int *)out = fcntl(chunk->descriptor, F_DUPFD_CLOEXEC, 0);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *given,
                                        CUmemAllocationHandleType type) {
    ADMIT(false);
    struct stat status;
    uint64_t id;
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
        fstat((int)(intptr_t)given, &status) < 0)
        return CUDA_ERROR_INVALID_VALUE;
    size_t size = (size_t)status.st_size;
    int descriptor = is_set("", "garble") ? share_create(size, &id)
                                          : fcntl((int)(intptr_t)given, F_DUPFD_CLOEXEC, 0);
    *handle = chunk_new((struct chunk){descriptor, size, CU_MEM_HANDLE_TYPE_NONE, true, 0});
    trace("open");
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr wish,
                             unsigned long long flags) {
    ADMIT(true);
    if (size % GRANULARITY || alignment || wish || flags)
        return CUDA_ERROR_INVALID_VALUE;
    *address = range_reserve(size)->address;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    ADMIT(false);
    struct range *range = range_find(address, size, true);
    if (!range || range->kind != RESERVED || range->size != size)
        return CUDA_ERROR_INVALID_VALUE;
    for (size_t at = 0; at < size; at += GRANULARITY)
        if (find(address + at))
            violation("freed addresses that are still mapped");
    range_release(range);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ADMIT(false);
    struct chunk *chunk = (struct chunk *)(uintptr_t)handle;
    const struct range *range = range_find(address, size, true);
    if (offset || flags || size != chunk->size || !range || range->kind != RESERVED ||
        (address - range->address) % GRANULARITY || find(address))
        return CUDA_ERROR_INVALID_VALUE;
    struct mapped *mapped = malloc(sizeof *mapped);
    if (!mapped || mmap(range->bytes + (address - range->address), size, PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_FIXED, chunk->descriptor, 0) == MAP_FAILED)
        abort();
    *mapped = (struct mapped){.address = address, .chunk = chunk};
    chunk->references++;
    pthread_mutex_lock(&mutex);
    TAILQ_INSERT_TAIL(&mappings, mapped, link);
    pthread_mutex_unlock(&mutex);
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    ADMIT(false);
    struct mapped *mapped = find(address);
    const struct range *range = range_find(address, size, true);
    if (!mapped || !range || mapped->address != address || mapped->chunk->size != size)
        return CUDA_ERROR_INVALID_VALUE;
    if (range->pending)
        violation("memory was unmapped while a copy was queued on it");
    pthread_mutex_lock(&mutex);
    TAILQ_REMOVE(&mappings, mapped, link);
    pthread_mutex_unlock(&mutex);
    unref(mapped->chunk);
    free(mapped);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                        size_t count) {
    ADMIT(true);
    if (count != 1 || access->location.id != ordinal_of(current_context()) ||
        access->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        return CUDA_ERROR_INVALID_VALUE;
    for (uintptr_t end = address + size; address < end;) {
        struct mapped *mapped = find(address);
        if (!mapped)
            return CUDA_ERROR_INVALID_VALUE;
        mapped->accessible = true;
        address += mapped->chunk->size;
    }
    return CUDA_SUCCESS;
}

/* A pool's memory reports that it has a descriptor, but only the pool's own functions can give
 * one. */
CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute name, CUdeviceptr address) {
    ADMIT(false);
    const struct range *range = range_find(address, 1, true);
    const struct mapped *mapped = find(address);
    if (!range)
        return CUDA_ERROR_INVALID_VALUE;
    if (name == CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES)
        *(uint64_t *)answer = mapped                  ? mapped->chunk->types
                              : range->kind == POOLED ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                                                      : 0;
    else if (name == CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR)
        *(CUdeviceptr *)answer = mapped ? mapped->address : range->address;
    else if (name == CU_POINTER_ATTRIBUTE_MAPPING_SIZE)
        *(size_t *)answer = mapped ? mapped->chunk->size : range->size;
    else
        return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}
