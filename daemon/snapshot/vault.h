/* The snapshots that this daemon holds for one root. A vault outlives the jobs that claim it, one
 * at a time, and sees to it that what they leave reaches storage. */
#pragma once

#include "daemon/member/steering.h"
#include "daemon/snapshot/snapshot.h"

/* A root as a rank has opened it. */
struct root {
    struct store *store;
    uint64_t device, inode;
    Pb__RootOptions options;
};

/* Who has claimed a vault, or last did. */
struct tenant {
    char *name;
    struct buffer attempt;
    uint32_t ranks; /* on this node */
    uint64_t timeout_ms, silence_ms;
};

struct vault {
    struct daemon *daemon;
    struct root root;
    struct tenant tenant;
    struct job *job;                   /* until its coordinator has had its last flush made */
    TAILQ_HEAD(shelf, snapshot) shelf; /* oldest first */
    struct step_id durable, replicated;
    unsigned busy; /* works and threads that use it */

    /* Among the nodes. */
    Pb__Roster *roster;
    bool roster_due; /* that of its job */
    struct depot *depot;
    TAILQ_HEAD(, copy) copies;
    TAILQ_HEAD(, writing) writings;
    TAILQ_HEAD(, memory_store) offered; /* to a resume */

    struct maintenance *maintenance;
    uint64_t progress_ms; /* when anything last moved towards its root */

    TAILQ_HEAD(, flush_waiter) waiters;
    uint64_t tickets;        /* of the flushes that the coordinator has been asked for */
    uint64_t closing_ticket; /* or 0 */
    uint32_t clean_closes;
    bool flush_tried; /* since the job has left */
    struct error flush_error;
    uint64_t retry_ms, expires_ms;

    bool in_custody; /* the descriptor store has the root */
    uint64_t taken, skipped, bytes_replicated, replication_ms;
    TAILQ_ENTRY(vault) link;
};

struct vault *vault_find(const struct daemon *daemon, uint64_t device, uint64_t inode);

/* One without a job. Borrows the root and the tenant. */
int vault_new(struct daemon *daemon, const struct root *root, const struct tenant *tenant,
              struct vault **out, struct error *err);

/* Gives the job the root's vault. Returns 0, -EAGAIN while an earlier job's is being seen to,
 * -EBUSY while another job is live, or another error. */
int vault_claim(struct job *job, const struct root *root, struct error *err);

/* Takes its part of an order, whichever kind that is. */
void vault_obey(struct vault *vault, const Pb__Order *order);

/* Does what has become possible. Never frees the vault. */
void vault_advance(struct vault *vault);

/* The asker is answered when the newest complete snapshot is durable. */
void vault_flush(struct vault *vault, struct asker asker);

/* Likewise, for a rank that is done with the root. Once all have closed it cleanly, the snapshots
 * are released. */
void vault_close(struct job *job, const struct root *root, bool clean, struct asker asker);

/* Whether a job is running on it. */
bool vault_is_live(const struct vault *vault);

/* Whether it has no job, and has done all that it can for the last one. */
bool vault_is_settled(const struct vault *vault);

bool vault_has_unflushed(const struct vault *vault);

/* For a flush. */
bool vault_awaits_coordinator(const struct vault *vault);

/* The flush that this node led has ended, with this durable step or this failure. */
void vault_flushed(struct vault *vault, struct step_id durable, const struct error *err);

/* No asker with this context is answered any more. */
void vaults_drop_asker(struct daemon *daemon, const void *context);

/* Retries flushes, drops what has expired, and frees the vaults that are empty. */
void vaults_tick(struct daemon *daemon);

/* Whether one has a job, work or a waiter. */
bool vaults_in_flight(const struct daemon *daemon);

/* Gives up, to make room, the snapshots that are spare. */
void vaults_reclaim(struct daemon *daemon);

/* The daemon is stopping: a flush that has failed gets one more try. */
void vaults_stop(struct daemon *daemon);

/* At the daemon's end. What the descriptor store has stays there. */
void vaults_close(struct daemon *daemon);
