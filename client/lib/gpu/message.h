/* Builds the message that describes the shared GPU shards to the CUDA worker. */
#pragma once

#include "client/lib/gpu/internal.h"

/* Adds the allocation at `base` to what the worker is to open. Returns 1, or 0 if it has no legacy
 * IPC handle. The source's context is current. `probe` is a probe's seed, or 0. */
int share_ipc(struct gpu_shards *gpu, uint32_t source, CUdeviceptr base, uint64_t probe,
              struct error *err);

/* Fills gpu->message once every shard has its transport, and opens the fd channel if it is
 * needed. */
int message_build(struct gpu_shards *gpu, bool for_load, struct error *err);
