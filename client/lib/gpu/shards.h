/* A request's GPU shards: handed to the daemon's CUDA worker where their memory can be shared, and
 * otherwise copied by this process. */
#pragma once

#include "client/lib/gpu/choice.h"
#include "client/lib/watch.h"

struct gpu_shards;

/* Records an event behind the trainer's work on each stream, and with a `watch` behind the copies
 * of its samples too. On failure *out may still be set, and needs gpu_shards_free(). */
int gpu_shards_prepare(const dcp_state *state, struct gpu_choice *choice, bool for_load,
                       struct watch *watch, struct gpu_shards **out, struct error *err);

/* Fills an empty buffer with these shards' samples (sample.h), end to end. */
int gpu_shards_sample(const struct gpu_shards *gpu, const vec_u32 *shards, struct buffer *samples,
                      struct error *err);

/* What the daemon is to copy, or NULL if that is nothing. */
Pb__GpuShards *gpu_shards_message(struct gpu_shards *gpu);

/* Takes the socket that is to go with the message, or gives -1. */
int gpu_shards_take_socket(struct gpu_shards *gpu);

/* For a call that no daemon will answer: makes the worker let go, and waits briefly for that. */
void gpu_shards_recall(struct gpu_shards *gpu);

/* The same, and then there is a new socket to take. */
int gpu_shards_offer_again(struct gpu_shards *gpu, struct error *err);

/* By transport. */
uint64_t *gpu_shards_bytes(struct gpu_shards *gpu);

/* Why they take those transports. Valid until gpu_shards_settle(). */
const char *gpu_shards_reason(const struct gpu_shards *gpu);

/* The worker has opened the shards, or with `refusal` could not, and they are this process's. */
int gpu_shards_settle(struct gpu_shards *gpu, const Pb__Failure *refusal, struct error *err);

/* The route on which this process copies the shard, or NO_INDEX. */
uint32_t gpu_shards_own_route(const struct gpu_shards *gpu, size_t shard);

/* Those that this process copies on are open. */
struct gpu_lane *gpu_shards_lanes(const struct gpu_shards *gpu, size_t *count);

/* Only once the daemon has let go: using an event after this is undefined. */
void gpu_shards_free(struct gpu_shards *gpu);
