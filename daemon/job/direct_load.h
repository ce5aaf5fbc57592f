/* A load from a snapshot lets this node's ranks and the CUDA worker copy straight out of the
 * snapshot buffers that are on the node. Only the rest of the bytes goes through the load's stream.
 */
#pragma once

#include "daemon/job/round.h"

/* A snapshot buffer that ranks copy from. */
struct direct_source {
    struct snapshot_buffer *buffer; /* borrowed, for as long as the load's folder is open */
    vec_segments segments;          /* the blocks that are needed, by their offsets in the buffer */
    bool *assigned;                 /* as in checked_blocks */
};

/* A zeroed struct copies nothing directly. */
struct direct_load {
    VEC(struct direct_source) sources;
    struct file_location *locations; /* for each stored file */
    struct rank_checks *checks;      /* for each call, and within that for each source */
    size_t check_count;
};

/* Both functions block, and are for the thread that plans the load. direct_load_locate() finds the
 * stored files that are in this node's snapshot buffers. direct_load_verify() comes after the plan:
 * it assigns blocks to the ranks, and verifies the other blocks. */
int direct_load_locate(struct direct_load *direct, struct store *store,
                       const struct checkpoint_index *index, struct error *err);
int direct_load_verify(struct direct_load *direct, const struct round *round,
                       const struct checkpoint_index *index, const struct load_plan *plan,
                       const struct rank_load *ranks, struct error *err);

/* Starts the next direct copy of the round's call with this number, if one is due. */
void direct_load_advance(const struct direct_load *direct, struct round *round, size_t call,
                         const struct rank_load *rank);

void direct_load_free(struct direct_load *direct);
