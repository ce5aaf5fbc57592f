/* A request's GPU shards: handed to the daemon's CUDA worker where their memory can be shared, and
 * otherwise copied by this process. */
#pragma once

#include "client/lib/state_wire.h"
#include "common/cuda/lane.h"

struct gpu_shards;

/* Records an event behind the trainer's work on each stream. On failure *out may still be set, and
 * needs gpu_shards_free(). */
int gpu_shards_prepare(const dcp_state *state, bool same_node, struct gpu_shards **out,
                       struct error *err);

/* What the daemon is to copy, or NULL if that is nothing. */
Pb__GpuShards *gpu_shards_message(struct gpu_shards *gpu);

/* The lane on which this process copies the shard, or NO_INDEX. */
uint32_t gpu_shards_own_lane(const struct gpu_shards *gpu, size_t shard);
const struct gpu_lane *gpu_shards_lanes(const struct gpu_shards *gpu);

/* Only once the daemon has let go: using an event after this is undefined. */
void gpu_shards_free(struct gpu_shards *gpu);
