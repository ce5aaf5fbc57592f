/* Which snapshots are complete among some nodes, and whether they still count. There is no I/O
 * here. */
#pragma once

#include "common/base/message.h"
#include "common/repo/root.h"
#include "proto/root.pb-c.h"

/* A save of a root. The step of none is -1. */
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

struct label {
    uint64_t root;
    struct step_id base;
};

struct label label_from_message(const Pb__Label *message);

struct found {
    struct step_id step;
    struct label label;
    uint32_t world_size;
    uint32_t *holders; /* for each rank and then the manifest, the index of an inventory */
    bool doubled;      /* every piece is in two of them */
};

typedef VEC(struct found) vec_found;

/* Fills an empty list with the complete snapshots, newest first. An inventory may be NULL. False if
 * memory runs out. */
bool survey_take(vec_found *found, Pb__Inventory *const *inventories, size_t count);
void survey_free(vec_found *found);

/* Whether the root and the durable step before the snapshot are still the same on storage. */
bool found_counts(const struct found *found, uint64_t root_id, const vec_steps *stored);

/* The snapshot itself on storage, or a later step of its attempt; or NO_STEP. */
struct step_id found_overtaken_by(const struct found *found, const vec_steps *stored);
