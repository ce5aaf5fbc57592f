/* A root on storage: its step-N folders and its id. Every function that takes a store blocks. */
#pragma once

#include "common/base/intern.h"
#include "common/format/checkpoint_index.h"
#include "common/format/root_names.h"

/* This file holds the root's id. It is not hidden, so that emptying a root removes it. */
#define ROOT_FILE "root.dcpd"

enum step_kind {
    STEP_ABSENT, /* or unfinished */
    STEP_NATIVE,
    STEP_TORCH_DCP,
    STEP_UNREADABLE,
};

struct stored_step {
    int64_t step;
    enum step_kind kind;
    struct checkpoint_id id; /* zero unless the step is native or torch DCP */
};

typedef VEC(struct stored_step) vec_steps;

/* The flags are those of store_open_folder(). */
int root_open_step(struct store *root, int64_t step, unsigned flags, struct store **out,
                   struct error *err);

struct stored_step root_look(struct store *root, int64_t step);

/* Fills an empty list with the steps in ascending order, including unfinished ones. */
int root_scan(struct store *root, vec_steps *steps, struct error *err);

/* Returns the newest committed step up to `step`, or one of STEP_ABSENT if there is none. */
struct stored_step steps_newest(const vec_steps *steps, int64_t step);

/* What the marks in a step's folder say. */
struct step_marks {
    bool damaged;
    struct blobs pins; /* the caller frees these */
};

/* Reads the marks among `names`, the listing of the step's folder. Read steps from the newest down
 * with the same `taken`, which collects their pins: a mark of a pin that a later step has is only a
 * leftover. Returns false if memory runs out. */
bool step_marks_read(struct step_marks *marks, struct stored_step step, const struct blobs *names,
                     struct intern *taken);

/* Sets *found to the step among `steps` that has the pin, or to -1. */
int root_find_pin(struct store *root, const vec_steps *steps, const char *pin, int64_t *found,
                  struct error *err);

/* Appends the committed steps in ascending order; with a `pin`, only the one that has it. */
int root_list_committed(struct store *root, const char *pin, vec_u64 *steps, struct error *err);

/* Records that a resume has found this checkpoint damaged. */
int root_mark_damaged(struct store *root, int64_t step, struct checkpoint_id id, struct error *err);

/* Sets *id to 0 if the root has none. */
int root_read_id(struct store *root, uint64_t *id, struct error *err);

/* Removes the root's id, which invalidates every snapshot taken so far. */
int root_remove_id(struct store *root, struct error *err);

/* Gives a root without an id a new one. */
int root_create_id(struct store *root, uint64_t *id, struct error *err);

/* Renames the checkpoints after `step`, so that they no longer count as steps. */
int root_set_aside(struct store *root, int64_t step, struct error *err);
