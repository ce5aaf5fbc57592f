/* Copies samples of GPU shards to the host. The copies follow the trainer's work on its own
 * streams. */
#pragma once

#include "client/lib/state/change_check.h"

struct gpu_shards;

/* Fills an empty buffer with the sample_for_digest() of each of these shards, end to end. */
int gpu_shards_sample(const struct gpu_shards *gpu, const vec_u32 *shards, struct buffer *samples,
                      struct error *err);

/* Copies the bytes from `begin` to `end` of a stream that holds one shard to `out`, and waits. */
int gpu_shard_read(const struct gpu_shards *gpu, uint32_t shard, const struct regions *stream,
                   uint64_t begin, uint64_t end, uint8_t *out, struct error *err);

/* Queues the copies of the change check's samples on the source's stream, and does not wait for
 * them. The source's context is current. */
int queue_change_samples(const struct gpu_shards *gpu, uint32_t source,
                         struct change_check *change_check, struct error *err);
