#include "common/cuda/vmm.h"

int vmm_reserve(struct vmm_range *range, uint64_t size, struct error *err) {
    CUdeviceptr base;
    int r = CUDA_CALL(err, cuMemAddressReserve, &base, size, 0, 0, 0);
    if (r == 0)
        *range = (struct vmm_range){.base = base, .size = size};
    return r;
}

int vmm_map_next(struct vmm_range *range, CUmemGenericAllocationHandle handle, uint64_t size,
                 struct error *err) {
    int r = vec_reserve(&range->chunks, 1)
                ? CUDA_CALL(err, cuMemMap, range->base + range->mapped, size, 0, handle, 0)
                : error_memory(err);
    if (r == 0) {
        range->chunks.at[range->chunks.count++] = size;
        range->mapped += size;
    }
    struct error later;
    int released = CUDA_CALL(r < 0 ? &later : err, cuMemRelease, handle);
    return r < 0 ? r : released;
}

int vmm_allow_access(const struct vmm_range *range, CUdevice device, struct error *err) {
    CUmemAccessDesc access = {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                              .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return CUDA_CALL(err, cuMemSetAccess, range->base, range->size, &access, 1);
}

bool vmm_free(struct vmm_range *range) {
    bool healthy = true;
    while (range->chunks.count) {
        uint64_t size = range->chunks.at[--range->chunks.count];
        healthy &= cuda.cuMemUnmap(range->base + (range->mapped -= size), size) == CUDA_SUCCESS;
    }
    if (range->base && healthy)
        healthy = cuda.cuMemAddressFree(range->base, range->size) == CUDA_SUCCESS;
    vec_free(&range->chunks);
    *range = (struct vmm_range){0};
    return healthy;
}

int vmm_allocate(struct vmm_range *range, CUdevice device, struct error *err) {
    CUmemAllocationProp kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}};
    CUmemGenericAllocationHandle handle;
    size_t size;
    int r = CUDA_CALL(err, cuMemGetAllocationGranularity, &size, &kind,
                      CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if (r < 0 || (r = vmm_reserve(range, size, err)) < 0 ||
        (r = CUDA_CALL(err, cuMemCreate, &handle, size, &kind, 0)) < 0 ||
        (r = vmm_map_next(range, handle, size, err)) < 0)
        return r;
    return vmm_allow_access(range, device, err);
}
