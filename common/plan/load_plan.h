/* Which blocks a node reads, and where each rank finds its boxes in them. */
#pragma once

#include "common/format/catalogue.h"
#include "common/plan/piece.h"

struct rank_load {
    const struct layout *wanted; /* set by the caller, as is allow_missing */
    bool allow_missing;

    vec_u64 pieces;
    struct blobs values; /* one for each shard of a value; empty if it is missing */
    vec_u32 missing;     /* leaves */
};

struct load_plan {
    vec_segments segments; /* each needed block once, ordered by file and offset */
    uint64_t stream_size;
};

/* Fills a zeroed plan and the ranks, all of which need freeing even on failure. Fails on the first
 * leaf that is missing or differs from the checkpoint's. */
int load_plan_build(struct load_plan *plan, const struct catalogue *catalogue,
                    struct rank_load *ranks, size_t rank_count, struct error *err);
void load_plan_free(struct load_plan *plan);
void rank_load_free(struct rank_load *rank);
