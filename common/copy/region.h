/* A region is a piece of the stream joined with its shard's address. Regions let a caller copy any
 * range of the stream. */
#pragma once

#include "common/base/error.h"
#include "common/tensor/box.h"
#include "common/tensor/piece.h"

/* Where a shard is. Strides are in elements and may be zero or negative. */
struct shard_memory {
    uint64_t address;
    uint32_t route; /* the caller's own tag, such as the GPU queue that copies it */
    unsigned element_size, dims;
    const uint64_t *extent;
    const int64_t *strides;
};

/* Gives the addresses from a shard's lowest byte to just past its highest. Returns false if the
 * shard is empty, or if the addresses overflow. */
bool shard_memory_bounds(const struct shard_memory *memory, uint64_t *begin, uint64_t *end);

/* Whether a shard that is not empty lies within `size` bytes from `base`. */
bool shard_memory_within(const struct shard_memory *memory, uint64_t base, uint64_t size);

/* The head of each shard in GpuShards.shards. Its extents follow, then its strides. */
enum {
    GPU_SHARD_NUMBER,
    GPU_SHARD_ALLOCATION,
    GPU_SHARD_OFFSET,
    GPU_SHARD_ELEMENT_SIZE,
    GPU_SHARD_DIMS,
    GPU_SHARD_WORDS,
};

/* `count` runs of `width` bytes. The pitches are the distances from one run to the next. */
struct rows {
    uint32_t route;
    uint64_t address, stream, width, count;
    int64_t address_pitch;
    uint64_t stream_pitch;
};

struct region;
struct axis;

/* A zeroed one is empty. */
struct regions {
    VEC(struct region) list;
    VEC(struct axis) axes;
};

/* Returns 1 and fills `memory`, or 0 for a shard that someone else copies, or -EBADMSG. */
typedef int locate_shard(void *context, uint64_t shard, struct shard_memory *memory);

/* Checks the pieces against their shards and the stream. Borrows nothing afterwards. */
int regions_build(struct regions *regions, struct span pieces, uint64_t stream_size,
                  locate_shard *locate, void *context, struct error *err);

/* Calls `visit` for all the bytes that lie between `begin` and `end` in the stream, and stops at
 * its first negative result. Callable from several threads at once. */
int regions_walk(const struct regions *regions, uint64_t begin, uint64_t end,
                 int (*visit)(void *context, const struct rows *rows), void *context);

/* Returns how many bytes the regions hold. */
uint64_t regions_size(const struct regions *regions);

void regions_free(struct regions *regions);
