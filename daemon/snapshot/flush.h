/* Leading a flush: finding the newest snapshot that is complete among the nodes that reply, having
 * its holders write it, and committing it. It needs no job and no coordinator. */
#pragma once

#include "common/repo/lease.h"
#include "daemon/snapshot/cache.h"

struct flush {
    struct snapshot_cache *cache;
    Pb__ServerList *servers;
    int64_t up_to;
    uint64_t root_id;
    const struct root_lease *lease;

    struct step_id durable; /* the snapshot, or what has overtaken it */
    bool written;
    bool outdated; /* it has failed because every snapshot is outdated */
};

/* Blocks; for a worker thread. */
int flush_run(struct flush *flush, struct error *err);
