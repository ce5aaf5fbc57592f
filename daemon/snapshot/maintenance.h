/* A snapshot cache's work on its root: one task at a time, under the root's lease. During a job
 * only rank 0's node does this work. Afterwards any node that flushes does. */
#pragma once

#include "common/repo/lease.h"
#include "daemon/snapshot/cache.h"

struct maintenance;

enum root_task_kind {
    TASK_ACQUIRE, /* nothing more */
    TASK_PREPARE, /* for a first save: find the durable step that snapshots will rest on */
    TASK_SCAN,    /* list the steps */
    TASK_ADOPT,   /* a resume has loaded the call's step */
    TASK_SWEEP,   /* apply retention */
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

/* It is idle. */
void maintenance_free(struct maintenance *maintenance);

/* Borrows the task until it is done, which is never within this call. */
void maintenance_queue(struct maintenance *maintenance, struct root_task *task);

/* NULL unless the lease is held. */
const struct root_lease *maintenance_lease(const struct maintenance *maintenance);

/* Whether snapshots can be labelled, or if there are none, checkpoints saved. */
bool maintenance_ready(const struct maintenance *maintenance);
struct lineage maintenance_lineage(const struct maintenance *maintenance);

/* Flushes the newest complete snapshot up to `step`, and then calls cache_flushed(). */
void maintenance_flush(struct maintenance *maintenance, int64_t step);

void maintenance_note_durable(struct maintenance *maintenance, struct step_id durable);

/* A save has ended; an `untidy` one has failed or has moved a pin. */
void maintenance_note_saved(struct maintenance *maintenance, bool untidy);

/* Whether old checkpoints are being removed, or are about to be. */
bool maintenance_is_deleting(const struct maintenance *maintenance);

/* Sends the lease's heartbeat when that is due, and says at once when the job has ended. */
void maintenance_renew_lease(struct maintenance *maintenance, uint64_t now);

bool maintenance_idle(const struct maintenance *maintenance);

/* It is idle. Returns true if there was a lease, whose release ends with cache_advance(). */
bool maintenance_release(struct maintenance *maintenance);
