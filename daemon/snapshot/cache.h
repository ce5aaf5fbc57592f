/* The snapshots that this daemon holds for one root. The cache's policy (daemon/core/member) makes
 * its decisions, and the modules of this folder carry them out. */
#pragma once

#include "daemon/core/member/cache_policy.h"
#include "daemon/runtime/node.h"
#include "daemon/transfer/staging_pool.h"

/* A root as a rank has opened it. */
struct root {
    struct store *store;
    uint64_t device, inode;
    Pb__RootOptions options;
};

/* What `dcpctl status` shows of a cache. */
struct cache_counters {
    uint64_t taken, skipped, bytes_replicated, replication_ms;
};

struct snapshot_cache {
    struct cache_policy policy;
    struct caches *caches;
    struct node *node;
    struct root root;
    struct job_settings owner; /* of the job that has claimed it, or last did */
    unsigned users;            /* the works, threads and stores that use it */
    uint64_t progress_ms;      /* when anything last moved towards its root */
    struct maintenance *maintenance;

    /* For the other nodes. */
    const struct shown *coordinator_host; /* as this node knows it, while it has a job */
    Pb__ServerList *servers;
    bool needs_servers; /* `servers` is not the present job's list */
    struct snapshot_server *server;
    TAILQ_HEAD(, replication) replications;
    TAILQ_HEAD(, flush_writer) writers;

    /* For a resume that is under way: what it may load, and a store for each snapshot of that. */
    Pb__Offers *offers;
    TAILQ_HEAD(, memory_store) offered;

    bool in_fd_store; /* the fd store has the root's descriptor */
    struct cache_counters counters;
    TAILQ_ENTRY(snapshot_cache) link;
};

struct caches {
    struct node *node;
    struct staging_pool *staging_pool;
    /* Called when a cache has ended a task or has become idle, which rounds may be waiting for. */
    void (*changed)(void *context);
    void *context;
    TAILQ_HEAD(, snapshot_cache) all;
};

static inline struct snapshot_cache *cache_of(const struct cache_policy *policy) {
    return CONTAINER_OF(policy, struct snapshot_cache, policy);
}

struct snapshot_cache *cache_find(const struct caches *caches, uint64_t device, uint64_t inode);

/* Makes a cache without a job. Copies the root and the owner, which had `ranks` ranks on this
 * node. */
int cache_new(struct caches *caches, const struct root *root, const struct job_settings *owner,
              size_t ranks, struct snapshot_cache **out, struct error *err);

/* Gives the member's job the root's cache, which borrows `coordinator_host` from then on. Returns
 * -EAGAIN while an earlier job's snapshots are being flushed, and -EBUSY while another job is
 * running on the root. */
int cache_claim(struct caches *caches, const struct root *root, struct member *member,
                const struct shown *coordinator_host, struct error *err);

/* Completes a pending snapshot, on rank 0's node. */
int cache_add_manifest(struct snapshot_cache *cache, struct checkpoint_id id, struct span manifest,
                       struct error *err);

/* A resume has loaded what the call says. */
void cache_adopt(struct snapshot_cache *cache, const Pb__RootCall *adopted);

/* Takes over the waiter, and answers it when the newest complete snapshot is durable. */
void cache_flush(struct snapshot_cache *cache, struct waiter *waiter);

/* A rank is done with the root. The reply is sent when the newest complete snapshot is durable.
 * Once all ranks have closed the root cleanly, the snapshots are dropped. */
void cache_close(struct caches *caches, const struct root *root, const struct member *member,
                 bool clean, struct reply_callback reply);

/* Whether the cache needs its job's coordinator for a flush. */
bool cache_awaits_coordinator(const struct snapshot_cache *cache);

/* Enforces deadlines, drops the snapshots that have expired, and frees the caches that are empty.
 */
void caches_tick(struct caches *caches);

/* Whether any cache has a job, work or a waiter. */
bool caches_in_flight(const struct caches *caches);

/* Drops the evictable snapshots, to make room. */
void caches_evict(struct caches *caches);

/* The daemon is stopping. */
void caches_stop(struct caches *caches);

/* At the daemon's end. What the fd store has stays there. */
void caches_close(struct caches *caches);
