/* The coordinator's choice of which nodes read which ranges together. A node is in at most one
 * relay, since communicators that share a GPU can deadlock. */
#pragma once

#include "daemon/core/file_ranges.h"

struct relay_place {
    uint32_t group; /* NO_INDEX if it reads by itself */
    uint32_t list;  /* the index of its ranges in `lists` */
    uint32_t rank, size;
};

struct relay_groups {
    struct relay_place *places; /* for each member; NULL if there is no relay */
    VEC(vec_u64) lists;
};

/* `wanted` has each member's ranges, or NULL. If memory runs out, no relay is chosen. */
void relay_groups_choose(struct relay_groups *groups, const Pb__FileRanges *const *wanted,
                         size_t count);
void relay_groups_free(struct relay_groups *groups);
