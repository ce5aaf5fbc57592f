/* A root on storage: its step-N folders, its id, and the lock of the job that uses it. All of it
 * blocks. */
#pragma once

#include "common/format/catalogue.h"
#include "proto/root.h"

/* Holds the id, and is what gets locked. It is not hidden, so that emptying a root removes it. */
#define ROOT_FILE "root.dcpd"

/* How often a live job touches that file. */
enum {
    ROOT_BEAT_MS = 500
};

enum step_kind {
    STEP_ABSENT, /* or unfinished */
    STEP_NATIVE,
    STEP_STOCK,
    STEP_UNREADABLE,
};

struct stored_step {
    int64_t step;
    enum step_kind kind;
    struct checkpoint_id id; /* zero unless it is native or stock */
};

typedef VEC(struct stored_step) vec_steps;

/* With OPEN_CREATE the folder is made if need be, to suit `file_mode`. Release it with
 * folder_free(). */
int root_open_step(const struct folder *root, int64_t step, unsigned flags, mode_t file_mode,
                   struct folder *out, struct error *err);

struct stored_step root_look(const struct folder *root, int64_t step);

/* Fills an empty list, in ascending order and with the unfinished ones. */
int root_scan(const struct folder *root, vec_steps *steps, struct error *err);

/* The newest committed one up to `step`; absent if there is none. */
struct stored_step steps_newest(const vec_steps *steps, int64_t step);

/* Waits for a holder that is finishing its work, and gives -EBUSY for one that beats. Sets *lock to
 * a descriptor, or to -1 in a root that this user cannot write. */
int root_lock(const struct folder *root, mode_t file_mode, uint64_t wait_ms,
              const atomic_bool *cancelled, int *lock, struct error *err);

/* Sets *id to 0 if the root has none. */
int root_read_id(const struct folder *root, uint64_t *id, struct error *err);

/* Gives it a new one, which voids every snapshot so far. */
int root_renew_id(const struct folder *root, int lock, uint64_t *id, struct error *err);

/* Renames the checkpoints after `step`, so that they are steps no longer. */
int root_set_aside(const struct folder *root, int64_t step, struct error *err);
