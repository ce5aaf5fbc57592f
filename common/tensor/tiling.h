/* Checks whether shards cover a tensor exactly. */
#pragma once

#include "common/tensor/layout.h"

struct tile {
    struct box box;
    uint32_t shard, rank;
};

typedef VEC(struct tile) vec_tiles;

/* Fills `tiles` with the leaf's non-empty shards, sorted by box and then by rank, so that replicas
 * are neighbours. */
bool tiles_collect(vec_tiles *tiles, const struct layout *layout, const struct leaf_index *index,
                   uint32_t leaf);

/* Checks that, replicas aside, every element lies in exactly one of the collected tiles. The error
 * names an element that does not, and the ranks concerned. */
int tiles_check(const vec_tiles *tiles, const struct layout *layout, uint32_t leaf,
                struct error *err);
