/* Finds which snapshots are complete among some nodes, and whether storage has made them outdated.
 * There is no I/O here. */
#pragma once

#include "common/base/message.h"
#include "common/repo/root.h"
#include "proto/root.pb-c.h"

/* Identifies one save of a root. NO_STEP stands for none. */
struct step_id {
    int64_t step;
    struct checkpoint_id id;
};

#define NO_STEP ((struct step_id){.step = -1})

/* The message borrows from the step. */
Pb__Step step_to_message(const struct step_id *step);
struct step_id step_from_message(const Pb__Step *message);

static inline bool step_is(struct step_id a, struct step_id b) {
    return a.step == b.step && checkpoint_id_equal(a.id, b.id);
}

struct lineage {
    uint64_t root;
    struct step_id base;
};

struct lineage lineage_from_message(const Pb__Lineage *message);

struct complete_snapshot {
    struct step_id step;
    struct lineage lineage;
    uint32_t world_size;
    uint32_t *holders; /* for each rank and then the manifest, the index of an inventory */
    bool redundant;    /* every buffer is in at least two inventories */
};

typedef VEC(struct complete_snapshot) vec_complete_snapshots;

/* Fills an empty list with the complete snapshots, newest first. An inventory may be NULL. False if
 * memory runs out. */
bool inventory_find_complete(vec_complete_snapshots *complete, Pb__Inventory *const *inventories,
                             size_t count);
void complete_snapshots_free(vec_complete_snapshots *complete);

/* Whether the root and the durable step before the snapshot are still the same on storage. */
bool snapshot_is_current(const struct complete_snapshot *snapshot, uint64_t root_id,
                         const vec_steps *stored);

/* Returns the checkpoint that makes the snapshot needless: the snapshot itself on storage, or a
 * later step of its attempt. Returns NO_STEP if there is none. */
struct step_id snapshot_overtaken_by(const struct complete_snapshot *snapshot,
                                     const vec_steps *stored);

/* What a flush is to do. */
struct flush_choice {
    const struct complete_snapshot *write; /* the snapshot to write, or NULL */
    struct step_id durable; /* that snapshot, or the checkpoint that has overtaken it; or NO_STEP */
    int64_t outdated;       /* without either: a step whose lineage storage contradicts, or -1 */
};

/* Chooses the newest snapshot up to the step `up_to` that is current or has been overtaken. */
struct flush_choice inventory_choose_flush(const vec_complete_snapshots *complete, int64_t up_to,
                                           uint64_t root_id, const vec_steps *stored);
