/* Which of a root's checkpoints stay, and removing the others. All of it blocks. */
#pragma once

#include "common/storage/root.h"

struct retention {
    int64_t below; /* only earlier steps are touched */
    uint32_t keep; /* 0 for all; otherwise `below` is durable, and the first of them */
    uint64_t keep_every;
    const vec_u64 *busy; /* steps that are being saved */
    bool at_start;       /* of a run: empty folders are leftovers, even if all steps are kept */
};

/* Removes dcpd's checkpoints that are neither kept nor being read, and what unfinished saves have
 * left. Goes on after a failure, and returns the first. */
int retention_apply(const struct folder *root, const struct retention *retention,
                    struct error *err);

/* Keeps a checkpoint from being removed, by any process, until the returned descriptor is closed.
 * Negative if the folder has no manifest to hold. */
int retention_hold(const struct folder *folder);

/* Marks a step's folder. A pin belongs to the newest committed step that has its mark. Returns 1 if
 * the mark is new. */
int retention_pin(const struct folder *folder, const char *pin, mode_t file_mode,
                  struct error *err);
void retention_unpin(const struct folder *folder, const char *pin);

/* The pin that a file of this name is the mark of, or nothing. */
struct span retention_pin_of(const char *name);
