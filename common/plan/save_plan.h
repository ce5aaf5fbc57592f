/* The save planner decides which rank writes which shard, and at which offset of which file. */
#pragma once

#include "common/format/manifest.h"
#include "common/format/slot.h"
#include "common/tensor/layout.h"

struct save_plan {
    /* These arrays have an entry for each shard of the planned layout. */
    uint32_t *slots;
    uint64_t *offsets;

    /* For each leaf: NO_INDEX, or the index in `names` of what replaces its ambiguous dotted
     * name. */
    uint32_t *renamed;
    struct blobs names;
    bool *superseded; /* for each leaf: it is an empty mapping with other leaves under it */

    VEC(struct planned_file) files; /* ordered by rank and slot */
};

/* Plans a whole job's layout into a zeroed `plan`, which needs save_plan_free() even on failure. */
int save_plan_build(struct save_plan *plan, const struct layout *layout, uint32_t world_size,
                    struct error *err);
void save_plan_free(struct save_plan *plan);

/* What the manifest lists: the written shards in their order, and the place of each. */
struct stored_list {
    struct layout layout;
    vec_u32 files;
    vec_u64 offsets;
};

/* `layout` is the one that was planned. The zeroed `list` needs stored_list_free() even on
 * failure. */
int stored_list_build(struct stored_list *list, const struct save_plan *plan,
                      const struct layout *layout, struct error *err);
void stored_list_free(struct stored_list *list);

/* Returns the file's index in plan->files, or NO_INDEX. */
uint32_t save_plan_file(const struct save_plan *plan, uint32_t rank, uint32_t slot);

/* Packs the manifest's sections that follow from the plan. `layout` is the one that was planned.
 * Returns false if memory runs out. */
bool plan_sections_pack(struct plan_sections *sections, const struct save_plan *plan,
                        const struct layout *layout);
