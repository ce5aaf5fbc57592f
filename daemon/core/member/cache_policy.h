/* The decisions of a snapshot cache: which snapshots of one root this node keeps, and when they are
 * flushed. A cache outlives the jobs that claim it, one at a time. While it has a job, that job's
 * coordinator decides (coordinator/snapshot_policy.h); afterwards the cache does. There is no I/O
 * and no clock here: events go in, and actions come out through the host.
 *
 *   IN_USE -> CLOSING -> FLUSH_TRIED -> IN_USE, once the next job claims it
 *   IN_USE or CLOSING -> ORPHANED <-> FLUSH_TRIED, if the coordinator is lost */
#pragma once

#include "daemon/core/member/member.h"
#include "daemon/core/member/snapshot.h"

enum cache_phase {
    CACHE_IN_USE,      /* a job has claimed it */
    CACHE_CLOSING,     /* that job has asked its coordinator for the last flush */
    CACHE_ORPHANED,    /* it has no job, and flushes its newest snapshot if storage lacks that */
    CACHE_FLUSH_TRIED, /* it has no job, and a flush has ended; a failed one is tried again later */
};

/* What is going on around the policy. */
struct cache_activity {
    bool maintaining; /* a task or a heartbeat is running on the root */
    bool leased;      /* this node holds the root's lease */
    bool writing;     /* snapshot buffers are being written for some node's flush */
    bool awaited;     /* a client waits for a flush */
    bool stopping;    /* the daemon is shutting down */
};

TAILQ_HEAD(snapshot_list, snapshot);

struct cache_policy;

/* Only `flush` may call back into the policy, with cache_policy_flush_ended(). */
struct cache_host {
    uint64_t (*now_ms)(void);
    struct cache_activity (*activity)(const struct cache_policy *cache);

    /* The snapshot's round has ended, or it has got more buffers or another lineage. */
    void (*snapshot_changed)(struct cache_policy *cache, struct snapshot *snapshot);
    /* Frees the snapshots that the policy has dropped, and retries the requests that wait for
     * memory. It is called even if none was dropped: a save that waits for an earlier save's
     * buffers must stop waiting once those have become a snapshot, since they will not be released.
     */
    void (*free_snapshots)(struct cache_policy *cache, struct snapshot_list *dropped);
    void (*note_durable)(struct cache_policy *cache, struct step_id durable);
    void (*note_replicated)(struct cache_policy *cache);

    void (*set_servers)(struct cache_policy *cache, const Pb__ServerList *servers);
    /* Fetches the buffers of `count` other members. Ends with cache_policy_replicated(). */
    void (*replicate)(struct cache_policy *cache, struct step_id step, uint32_t count);
    /* Flushes the newest complete snapshot up to this step. Ends with cache_policy_flush_ended().
     */
    void (*flush)(struct cache_policy *cache, int64_t up_to);

    /* Sends the lease's heartbeat if that is due. */
    void (*renew_lease)(struct cache_policy *cache);
    /* Returns true if there was a lease, whose release ends with cache_policy_advance(). */
    bool (*release_lease)(struct cache_policy *cache);

    /* The coordinator has answered the flush requests up to this number. */
    void (*flush_answered)(struct cache_policy *cache, uint64_t number, const struct error *err);
    /* The job is about to be detached from the cache. */
    void (*detach)(struct cache_policy *cache);
    /* The cache has no job and nothing left to do. With `released`, the job has closed the root
     * cleanly, and its memory is needed no more. */
    void (*idle)(struct cache_policy *cache, bool released);
};

struct cache_policy {
    const struct cache_host *host;
    enum cache_phase phase;
    struct member *member; /* of the job that has claimed it, or NULL */
    size_t ranks;          /* that the last such job had on this node */
    size_t clean_closes;   /* how many of them have closed the root cleanly */

    struct snapshot_list snapshots; /* oldest first */
    struct step_id durable, replicated;

    uint64_t flush_requests;  /* how many were sent to the coordinator */
    uint64_t closing_request; /* the number of the request for the last flush */
    struct error flush_error;
    uint64_t retry_ms; /* when a failed flush is tried again */
    uint64_t linger_ms, expires_ms;
};

/* It starts without a job. Snapshots stay for `linger_ms` after their job has gone. */
void cache_policy_init(struct cache_policy *cache, const struct cache_host *host, size_t ranks,
                       uint64_t linger_ms);

/* The cache is idle, and the member has no other. */
void cache_policy_claim(struct cache_policy *cache, struct member *member);

/* The coordinator's orders. */
void cache_policy_keep(struct cache_policy *cache, const Pb__Keep *keep);
void cache_policy_receive_flushed(struct cache_policy *cache, const Pb__Flushed *flushed);

/* The ends of the host's actions. `err` may hold no error. */
void cache_policy_replicated(struct cache_policy *cache, struct step_id step,
                             const struct error *err);
void cache_policy_flush_ended(struct cache_policy *cache, struct step_id durable,
                              const struct error *err);

/* A client wants the newest snapshot flushed. Returns the number of the request to the coordinator,
 * or 0 if the client is to wait until the cache is idle. Call cache_policy_advance() next. */
uint64_t cache_policy_request_flush(struct cache_policy *cache);

/* A rank is done with the root. Call cache_policy_advance() next. */
void cache_policy_close(struct cache_policy *cache, bool clean);

/* Starts whichever of these is due: the job's last flush, an orphaned cache's own flush, the
 * lease's heartbeat, and the lease's release. */
void cache_policy_advance(struct cache_policy *cache);

/* As cache_policy_advance(), and tries a failed flush again. Returns whether the snapshots have
 * lingered long enough to be dropped. */
bool cache_policy_tick(struct cache_policy *cache);

/* The daemon is shutting down, so a flush that has failed gets one more try. */
void cache_policy_stop(struct cache_policy *cache);

/* Whether a job is running on the root. */
bool cache_policy_is_live(const struct cache_policy *cache);

/* Whether it has no job, and has done all that it can for the last one. */
bool cache_policy_is_idle(const struct cache_policy *cache);

/* Whether its newest snapshot is not on storage. */
bool cache_policy_has_unflushed(const struct cache_policy *cache);
