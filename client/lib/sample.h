/* The bytes by which a shard is compared with other ranks': all of a small one, and runs that are
 * spread evenly over a large one. They depend on its elements' row-major order, not on its strides.
 */
#pragma once

#include "common/copy/region.h"

/* In bytes. */
size_t sample_size(const struct shard_memory *memory);

/* Whether the sample is the shard's memory as it lies. */
bool sample_is_in_place(const struct shard_memory *memory);

/* Calls `visit` for the rows that make up the sample, whose stream starts at 0. Stops at its first
 * negative result. */
int sample_walk(const struct shard_memory *memory, int (*visit)(void *, const struct rows *),
                void *context);
