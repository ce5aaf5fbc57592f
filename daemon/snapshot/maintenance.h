/* A snapshot cache's work on its root: one task at a time, under the root's lease. During a job
 * only rank 0's node does this work. Afterwards any node that flushes does. */
#pragma once

#include "common/repo/lease.h"
#include "daemon/snapshot/cache.h"

struct maintenance;

enum root_task_kind {
    TASK_ACQUIRE,   /* only acquire the lease */
    TASK_PREPARE,   /* for a first save: find the durable step for the snapshots' lineage */
    TASK_SCAN,      /* list the steps */
    TASK_ADOPT,     /* a resume has loaded the call's step */
    TASK_RETENTION, /* apply retention */
    TASK_FLUSH,
};

/* Every task first acquires the lease, unless that is held. */
struct root_task {
    enum root_task_kind kind;
    const Pb__RootCall *call; /* borrowed; for PREPARE and ADOPT */
    void (*done)(struct root_task *task);

    atomic_bool cancelled;

    /* Its results. */
    struct error error;
    vec_steps steps;
    uint64_t root_id;
    TAILQ_ENTRY(root_task) link;
};

struct maintenance *maintenance_new(struct snapshot_cache *cache);

/* The maintenance must be idle. */
void maintenance_free(struct maintenance *maintenance);

/* Borrows the task until it is done, which is never within this call. */
void maintenance_queue(struct maintenance *maintenance, struct root_task *task);

/* NULL unless the lease is held. */
const struct root_lease *maintenance_lease(const struct maintenance *maintenance);

/* Whether a save may start without a TASK_PREPARE: the lineage for its snapshot, if it has one, is
 * known. */
bool maintenance_ready(const struct maintenance *maintenance);
struct lineage maintenance_lineage(const struct maintenance *maintenance);

/* Flushes the newest complete snapshot up to `step`, and then calls cache_policy_flush_ended(). */
void maintenance_flush(struct maintenance *maintenance, int64_t step);

void maintenance_note_durable(struct maintenance *maintenance, struct step_id durable);

/* A save has ended, so retention is queued. With `needs_cleanup`, the save has failed or has moved
 * a pin, and retention runs even if `keep` is not set. */
void maintenance_note_saved(struct maintenance *maintenance, bool needs_cleanup);

/* Whether old checkpoints are being removed, or are about to be. */
bool maintenance_is_deleting(const struct maintenance *maintenance);

/* Sends the lease's heartbeat when that is due, and marks the lease as closing as soon as the job
 * has ended. */
void maintenance_renew_lease(struct maintenance *maintenance, uint64_t now);

bool maintenance_idle(const struct maintenance *maintenance);

/* The maintenance must be idle. Returns true if there was a lease, whose release ends with
 * cache_policy_advance(). */
bool maintenance_release(struct maintenance *maintenance);
