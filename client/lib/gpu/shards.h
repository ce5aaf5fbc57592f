/* A request's GPU shards. The daemon's CUDA worker copies those whose memory can be shared, and
 * this process copies the others. */
#pragma once

#include "client/lib/gpu/choice.h"
#include "client/lib/state/change_check.h"

struct gpu_shards;

/* Chooses each shard's transport, and records an event on each stream after the trainer's queued
 * work. With a `change_check`, the event also follows the copies of its samples. On failure *out
 * may still be set, and needs gpu_shards_free(). */
int gpu_shards_prepare(const dcp_state *state, struct gpu_choice *choice, bool for_load,
                       struct change_check *change_check, struct gpu_shards **out,
                       struct error *err);

/* Returns what the worker is to copy, or NULL if it has nothing to copy. Accepts NULL. */
Pb__GpuShards *gpu_shards_message(struct gpu_shards *gpu);

/* Returns the bytes that each transport moves, indexed by enum transport. */
uint64_t *gpu_shards_bytes(struct gpu_shards *gpu);

/* Returns why the shards take those transports. The text is valid until
 * gpu_shards_apply_decision(). */
const char *gpu_shards_reason(const struct gpu_shards *gpu);

/* Records that the worker has opened the shards. With a `refusal` it has not, and this process
 * prepares to copy them. */
int gpu_shards_apply_decision(struct gpu_shards *gpu, const Pb__Failure *refusal,
                              struct error *err);

/* Returns the gpu_route() on which this process copies the shard, or NO_INDEX if it does not. */
uint32_t gpu_shards_own_route(const struct gpu_shards *gpu, size_t shard);

/* Returns one queue for each stream. Only the queues on which this process copies are open. */
struct gpu_queue *gpu_shards_queues(const struct gpu_shards *gpu, size_t *count);

/* Call this only once the worker has closed the shards, because it destroys the events that the
 * worker waits for. */
void gpu_shards_free(struct gpu_shards *gpu);
