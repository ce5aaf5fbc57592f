/* Decides which of a root's checkpoints stay, and removes the others. */
#pragma once

#include "common/repo/lease.h"
#include "common/repo/root.h"

struct retention {
    int64_t up_to; /* later checkpoints are neither counted nor removed */
    uint32_t keep; /* how many of the newest whole ones stay; 0 for all */
    uint64_t keep_every;
    const vec_u64 *busy; /* NULL, or the steps that the holder is saving */
    /* The lease is new, so what earlier holders left unfinished is removed, even at steps after
     * `up_to`. */
    bool at_start;
};

/* Removes dcpd's checkpoints that are neither kept nor being read, and what unfinished saves have
 * left. Goes on after a failure, and returns the first. Blocks. */
int retention_apply(const struct root_lease *lease, const struct retention *retention,
                    struct error *err);
