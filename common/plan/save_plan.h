/* Who writes which shard, at which place of which file. */
#pragma once

#include "common/tensor/layout.h"

/* A rank's files are told apart by slot. A file holds at most one shard of a tensor, so a rank's
 * nth shard of one goes to slot n * SLOT_KINDS, plus whichever of these apply. */
enum {
    SLOT_BARE = 1, /* it is rank-local, or stock readers could not load its dtype */
    SLOT_FROZEN = 2,
    SLOT_KINDS = 4,
};

static inline bool slot_is_safetensors(uint32_t slot) {
    return !(slot & SLOT_BARE);
}

#define SLOT_UNWRITTEN NO_INDEX      /* a replica, or empty */
#define SLOT_MANIFEST (NO_INDEX - 1) /* a value */

struct planned_file {
    uint32_t rank, slot;
    uint64_t data_size;
};

struct save_plan {
    /* For each shard of the planned layout. */
    uint32_t *slots;
    uint64_t *offsets;

    /* For each leaf: NO_INDEX, or which of `names` stands in for its ambiguous dotted name. */
    uint32_t *renamed;
    struct blobs names;
    bool *superseded; /* for each leaf: an empty mapping that gives way */

    VEC(struct planned_file) files; /* ordered by rank and slot */
};

/* Plans a whole job's layout into a zeroed `plan`, which needs save_plan_free() even on failure. */
int save_plan_build(struct save_plan *plan, const struct layout *layout, uint32_t world_size,
                    struct error *err);
void save_plan_free(struct save_plan *plan);

/* What the manifest lists: the written shards in their order, and each one's place. */
struct stored_list {
    struct layout layout;
    vec_u32 files;
    vec_u64 offsets;
};

/* `layout` is the planned one. The zeroed `list` needs stored_list_free() even on failure. */
int stored_list_build(struct stored_list *list, const struct save_plan *plan,
                      const struct layout *layout, struct error *err);
void stored_list_free(struct stored_list *list);

/* The file's position among the plan's, or NO_INDEX. */
uint32_t save_plan_file(const struct save_plan *plan, uint32_t rank, uint32_t slot);
