/* The load planner decides which blocks a node reads, and where each rank finds its boxes in
 * them. */
#pragma once

#include "common/plan/match.h"
#include "common/tensor/piece.h"

/* Where a stored file lies in a snapshot buffer, which ranks can map. */
struct file_location {
    uint32_t staging_id; /* NO_INDEX if the file is in no such buffer */
    uint64_t offset;
};

/* For a direct load: the pieces that a rank copies straight out of one snapshot buffer. Their
 * offsets count from the start of that buffer. */
struct direct_copy {
    uint32_t staging_id;
    vec_u64 pieces;
};

struct rank_load {
    const struct layout *wanted; /* the caller sets `wanted`, `options` and `locations` */
    struct load_options options;
    const struct file_location
        *locations; /* for each file; NULL to take everything from the stream */

    vec_u64 pieces;
    vec_segments segments; /* of its own stream, if the plan has one for each rank */
    uint64_t stream_size;
    VEC(struct direct_copy) direct_copies;
    struct blobs values; /* one for each shard of a value; empty if it is missing */
    vec_u32 missing;     /* the wanted leaves that the checkpoint lacks */
};

struct load_plan {
    /* In a single stream, the ranks' files follow one another, and each rank waits for its turn.
     * The caller sets this flag to allow a stream for each rank. The planner clears it if such
     * streams would read noticeably more. */
    bool stream_for_each_rank;
    vec_segments segments; /* each needed block once, ordered by file and offset */
    uint64_t stream_size;
    vec_segments direct_segments; /* in the same form, the blocks of the direct copies */
    vec_views views;              /* numbered as files, after the checkpoint index's own */
    struct buffer used;           /* a bit for each stored leaf that some rank loads */
};

/* Fills the ranks and an otherwise zeroed plan, all of which need freeing even on failure. Fails at
 * the first leaf that is missing or differs from the checkpoint's. May block on the store. */
int load_plan_build(struct load_plan *plan, const struct checkpoint_index *checkpoint_index,
                    struct store *store, struct rank_load *ranks, size_t rank_count,
                    struct error *err);
void load_plan_free(struct load_plan *plan);
void rank_load_free(struct rank_load *rank);

static inline bool load_plan_uses(struct span used, uint32_t leaf) {
    return leaf / 8 < used.size && used.data[leaf / 8] >> leaf % 8 & 1;
}
