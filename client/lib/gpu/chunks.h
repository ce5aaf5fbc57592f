/* Shares VMM memory, such as PyTorch's expandable segments, with the CUDA worker. A tensor may span
 * several chunks, and a chunk may hold several tensors. */
#pragma once

#include "client/lib/gpu/internal.h"

/* Adds the chunks from `low` to `high` to what the worker is to open. Returns 1, or 0 if they
 * cannot be shared by descriptors. The source's context is current. `probe` is a probe's seed, or
 * 0. */
int share_vmm(struct gpu_shards *gpu, uint32_t source, CUdeviceptr low, CUdeviceptr high,
              uint64_t probe, struct error *err);

/* Joins neighbouring chunks into allocations, once all have been added. */
int chunks_finish(struct gpu_shards *gpu, struct error *err);

/* The thread that answers the worker's requests for descriptors. Its argument is the gpu_shards. */
void *chunks_serve(void *argument);
