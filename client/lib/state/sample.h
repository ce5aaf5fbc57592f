/* A sample is the bytes that stand for a shard: all of a small shard, or runs that are spread
 * evenly over a large one, from its first element to its last. The runs follow the elements'
 * row-major order, whatever the strides. */
#pragma once

#include "common/copy/region.h"

/* Lengths and positions count elements. */
struct sample {
    const struct shard_memory *memory;
    uint64_t runs, run_length;
    uint64_t step, last_start; /* the last run need not start at a multiple of `step` */
};

/* Both borrow the memory. A sample for a digest is compared with other ranks' samples. A sample for
 * changes is smaller, since a lazy save takes one of every shard. */
struct sample sample_for_digest(const struct shard_memory *memory);
struct sample sample_for_changes(const struct shard_memory *memory);

/* Returns the size in bytes. */
size_t sample_size(struct sample sample);

uint64_t sample_run_start(struct sample sample, uint64_t run);

/* Whether the sample is exactly the shard's memory, so that it needs no gathering. */
bool sample_is_in_place(struct sample sample);

/* Calls `visit` for the rows that make up the sample, with stream offsets that start at 0. Stops at
 * the first negative result. */
int sample_walk(struct sample sample, int (*visit)(void *, const struct rows *), void *context);

/* A visitor that copies rows of host memory to `out`, at their offsets in the stream. */
int gather_rows(void *out, const struct rows *rows);

/* Copies the sample of a shard in host memory to `out`. */
void sample_gather(struct sample sample, uint8_t *out);
