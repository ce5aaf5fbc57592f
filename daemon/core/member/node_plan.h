/* A node's merged layout and its part of the save plan, kept from one save to the next. */
#pragma once

#include "common/format/shard_file.h"
#include "common/tensor/shared_layout.h"
#include "proto/job.pb-c.h"

struct node_layout {
    struct layout merged;
    size_t rank_count;
    struct shared_layout *ranks[]; /* in the order of their ranks, like the merged shards */
};

struct rank_layout {
    uint32_t rank;
    struct shared_layout *layout;
    const uint64_t *digests; /* as in SaveCall */
    size_t digest_count;
};

/* Unless *layout, which may be NULL, is made of these very layouts, replaces it by one that is and
 * appends the new one to `packed`. */
int node_layout_update(struct node_layout **layout, const struct rank_layout *ranks, size_t count,
                       struct buffer *packed, struct error *err);

/* Appends the ranks' digests, numbered by the merged layout's leaves: the first digest of each
 * leaf, and one that differs if there is one. Returns false if memory runs out. */
bool node_layout_merge_digests(const struct node_layout *layout, const struct rank_layout *ranks,
                               vec_u64 *merged);
void node_layout_free(struct node_layout *layout);

struct rank_plan {
    struct rank_files files;
    vec_u32 values; /* which of the rank's values go into the manifest */
};

struct node_plan {
    unsigned references;
    size_t rank_count;
    struct rank_plan ranks[];
};

/* On success the caller owns a reference to *out, which borrows nothing. */
int node_plan_build(const struct node_layout *layout, const Pb__MemberPlan *message,
                    struct node_plan **out, struct error *err);
struct node_plan *node_plan_ref(struct node_plan *plan);
void node_plan_unref(struct node_plan *plan);
