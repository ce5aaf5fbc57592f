/* Memory with a known pattern, which the worker must find before it trusts a transport. */
#include "client/lib/gpu/internal.h"
#include "common/base/machine.h"

/* The driver packs smaller allocations together, and shares them only as a whole. */
#define PROBE_BYTES (2 * MIB)

static bool allocate_vmm(struct vmm_range *range, CUdevice device) {
    CUmemAllocationProp kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}};
    CUmemGenericAllocationHandle handle;
    struct error err;
    size_t size;
    return !cuda.cuMemGetAllocationGranularity(&size, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM) &&
           vmm_reserve(range, size, &err) == 0 && !cuda.cuMemCreate(&handle, size, &kind, 0) &&
           vmm_map_next(range, handle, size, &err) == 0 && vmm_grant(range, device, &err) == 0;
}

int share_probe(struct gpu_shards *gpu, uint32_t number, enum transport transport,
                struct error *err) {
    struct source *source = &gpu->sources.at[number];
    bool legacy = transport == TRANSPORT_IPC;
    if (legacy ? cuda.cuMemAlloc(&source->ipc_probe, PROBE_BYTES) != CUDA_SUCCESS
               : !allocate_vmm(&source->vmm_probe, gpu->lanes.at[number].device))
        return 0;
    CUdeviceptr address = legacy ? source->ipc_probe : source->vmm_probe.base;
    uint64_t seed = random_u64() | 1;
    struct probe_pattern pattern;
    probe_pattern_fill(&pattern, seed);
    /* From memory that is not pinned, the driver has taken its copy when this returns. */
    int r = CUDA_CALL(err, cuMemcpyHtoDAsync, address, &pattern, sizeof pattern, source->stream);
    if (r < 0)
        return r;
    return legacy ? share_ipc(gpu, number, address, seed, err)
                  : share_vmm(gpu, number, address, address + sizeof pattern, seed, err);
}

void free_probes(struct source *source) {
    /* Its pattern may still be on its way. */
    if (source->ipc_probe || source->vmm_probe.base)
        cuda.cuStreamSynchronize(source->stream);
    if (source->ipc_probe)
        cuda.cuMemFree(source->ipc_probe);
    vmm_free(&source->vmm_probe);
}
