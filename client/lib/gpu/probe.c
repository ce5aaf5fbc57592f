#include "client/lib/gpu/probe.h"

#include "client/lib/gpu/chunks.h"
#include "client/lib/gpu/message.h"
#include "common/base/machine.h"

/* The driver packs smaller allocations together, and shares them only as a whole. */
#define PROBE_BYTES (2 * MIB)

int share_probe(struct gpu_shards *gpu, uint32_t number, enum transport transport,
                struct error *err) {
    struct source *source = &gpu->sources.at[number];
    struct error unshared;
    bool legacy = transport == TRANSPORT_IPC;
    if (legacy ? cuda.cuMemAlloc(&source->ipc_probe, PROBE_BYTES) != CUDA_SUCCESS
               : vmm_allocate(&source->vmm_probe, gpu->queues.at[number].device, &unshared) < 0)
        return 0;
    CUdeviceptr address = legacy ? source->ipc_probe : source->vmm_probe.base;
    uint64_t seed = random_u64() | 1;
    struct probe_pattern pattern;
    probe_pattern_fill(&pattern, seed);
    /* The pattern may go out of scope: the driver copies pageable memory before this call
     * returns. */
    int r = CUDA_CALL(err, cuMemcpyHtoDAsync, address, &pattern, sizeof pattern, source->stream);
    if (r < 0)
        return r;
    return legacy ? share_ipc(gpu, number, address, seed, err)
                  : share_vmm(gpu, number, address, address + sizeof pattern, seed, err);
}

void free_probes(struct source *source) {
    /* The copy of the pattern may still be queued. */
    if (source->ipc_probe || source->vmm_probe.base)
        cuda.cuStreamSynchronize(source->stream);
    if (source->ipc_probe)
        cuda.cuMemFree(source->ipc_probe);
    vmm_free(&source->vmm_probe);
}
