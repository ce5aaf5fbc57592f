/* Leaves that several ranks hold with different contents. The lowest rank's content stays at the
 * leaf's path, and the others' go under the notes, as docs/format.md describes. */
#pragma once

#include "common/tensor/layout.h"
#include "proto/job.pb-c.h"

struct digest_comparison {
    struct first_digest *firsts; /* by the job's leaves */
    size_t leaf_count;
};

/* Both functions return false if memory runs out. digests_end() appends the leaves that differ, in
 * ascending order, and frees the comparison. */
bool digests_begin(struct digest_comparison *comparison, size_t leaf_count);
bool digests_end(struct digest_comparison *comparison, vec_u32 *differing);

/* `job_leaves` has, for each leaf of the member's layout, its number in the job's. */
void digests_compare(struct digest_comparison *comparison, const Pb__Joined *joined,
                     const vec_u32 *job_leaves);

/* Gives each rank but the lowest a leaf of its own for each differing leaf. The shards keep their
 * order. */
int differing_separate(struct layout *layout, const vec_u32 *differing, struct error *err);
