/* The bytes that stand for a shard: all of a small one, and runs that are spread evenly over a
 * large one, from its first element to its last. They depend on its elements' row-major order, not
 * on its strides. */
#pragma once

#include "common/copy/region.h"

/* In elements. */
struct sample {
    const struct shard_memory *memory;
    uint64_t runs, run_length;
    uint64_t step, last_start; /* the last run may be out of step */
};

/* These borrow the memory. The first is to compare a shard with other ranks'. The second is to
 * notice that it has changed, and is smaller, since a lazy save takes one of every shard. */
struct sample sample_to_compare(const struct shard_memory *memory);
struct sample sample_to_watch(const struct shard_memory *memory);

/* In bytes. */
size_t sample_size(struct sample sample);

uint64_t sample_run_start(struct sample sample, uint64_t run);

/* Whether the sample is the shard's memory as it lies. */
bool sample_is_in_place(struct sample sample);

/* Calls `visit` for the rows that make up the sample, whose stream starts at 0. Stops at its first
 * negative result. */
int sample_walk(struct sample sample, int (*visit)(void *, const struct rows *), void *context);

/* Copies that of a shard in host memory. */
void sample_gather(struct sample sample, uint8_t *out);
