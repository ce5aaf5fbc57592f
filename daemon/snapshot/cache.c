#include "daemon/snapshot/cache.h"

#include <inttypes.h>

#include "common/base/machine.h"
#include "daemon/core/member/snapshot_list.h"
#include "daemon/service/log.h"
#include "daemon/snapshot/buffers.h"
#include "daemon/snapshot/cache_host.h"
#include "daemon/snapshot/fd_store.h"
#include "daemon/snapshot/flush_writer.h"
#include "daemon/snapshot/maintenance.h"
#include "daemon/snapshot/memory_store.h"
#include "daemon/snapshot/replication.h"
#include "daemon/snapshot/server.h"

struct snapshot_cache *cache_find(const struct caches *caches, uint64_t device, uint64_t inode) {
    struct snapshot_cache *cache;
    TAILQ_FOREACH(cache, &caches->all, link)
        if (cache->root.device == device && cache->root.inode == inode)
            break;
    return cache;
}

static void owner_free(struct job_settings *owner) {
    free(owner->name);
    buffer_free(&owner->attempt);
}

/* Nothing is using the cache. */
static int set_root_and_owner(struct snapshot_cache *cache, const struct root *root,
                              const struct job_settings *owner, struct error *err) {
    struct job_settings copy = *owner;
    copy.name = strdup(owner->name);
    copy.attempt = (struct buffer){0};
    buffer_add(&copy.attempt, owner->attempt.at, owner->attempt.count);
    if (!copy.name || copy.attempt.failed) {
        owner_free(&copy);
        return error_memory(err);
    }
    store_ref(root->store);
    store_unref(cache->root.store);
    owner_free(&cache->owner);
    cache->root = *root;
    cache->owner = copy;
    return 0;
}

static void cache_free(struct snapshot_cache *cache) {
    TAILQ_REMOVE(&cache->caches->all, cache, link);
    maintenance_free(cache->maintenance);
    message_free(cache->servers);
    store_unref(cache->root.store);
    owner_free(&cache->owner);
    free(cache);
}

int cache_new(struct caches *caches, const struct root *root, const struct job_settings *owner,
              size_t ranks, struct snapshot_cache **out, struct error *err) {
    struct snapshot_cache *cache = malloc(sizeof *cache);
    if (!cache)
        return error_memory(err);
    *cache = (struct snapshot_cache){.caches = caches, .node = caches->node};
    cache_policy_init(&cache->policy, &snapshot_cache_host, ranks, caches->node->options.linger_ms);
    TAILQ_INIT(&cache->replications);
    TAILQ_INIT(&cache->writers);
    TAILQ_INIT(&cache->offered);
    TAILQ_INSERT_TAIL(&caches->all, cache, link);
    cache->maintenance = maintenance_new(cache);
    int r = cache->maintenance ? set_root_and_owner(cache, root, owner, err) : error_memory(err);
    if (r < 0)
        cache_free(cache);
    else
        *out = cache;
    return r;
}

static void give_buffers_to(const struct snapshot_cache *cache, const struct member *member) {
    const struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &cache->policy.snapshots, link)
        for (size_t i = 0; i < snapshot->buffers.count; i++)
            if (snapshot->buffers.at[i]->staging)
                snapshot->buffers.at[i]->staging->owner = member;
}

int cache_claim(struct caches *caches, const struct root *root, struct member *member,
                const struct shown *coordinator_host, struct error *err) {
    struct snapshot_cache *cache = cache_find(caches, root->device, root->inode);
    if (member->cache && member->cache->phase == CACHE_IN_USE)
        return cache_of(member->cache) == cache
                   ? 0
                   : error_set(err, -EINVAL, "the job is using the root %s; close that first",
                               cache_of(member->cache)->root.store->path);
    if (cache && cache_policy_is_live(&cache->policy))
        return error_set(
            err, -EBUSY,
            "another job (%s) is running on %s; stop it, or give this one another root",
            cache->owner.name, root->store->path);
    if (member->cache || (cache && !cache_policy_is_idle(&cache->policy)))
        return -EAGAIN;
    int r = cache ? set_root_and_owner(cache, root, &member->job, err)
                  : cache_new(caches, root, &member->job, member->ranks.count, &cache, err);
    if (r < 0)
        return r;
    give_buffers_to(cache, member);
    cache->coordinator_host = coordinator_host;
    cache->needs_servers = true;
    cache_policy_claim(&cache->policy, member);
    return 0;
}

int cache_add_manifest(struct snapshot_cache *cache, struct checkpoint_id id, struct span manifest,
                       struct error *err) {
    struct snapshot *snapshot = snapshots_find(&cache->policy, id);
    if (!snapshot)
        return error_set(err, -ECANCELED, "the coordinator's own node has left the round");
    struct snapshot_buffer *buffer = NULL;
    int r = snapshot_buffer_of_manifest(cache->caches->staging_pool, snapshot->world_size, manifest,
                                        &buffer, err);
    if (r < 0 || !snapshot_add_buffer(snapshot, buffer))
        return r < 0 ? r : error_memory(err);
    snapshot->lineage = maintenance_lineage(cache->maintenance);
    return 0;
}

void cache_adopt(struct snapshot_cache *cache, const Pb__RootCall *adopted) {
    Pb__Offers *offers = cache->offers;
    cache->offers = NULL;
    replication_cancel(cache);
    memory_stores_withdraw(cache);
    snapshots_adopt(&cache->policy, offers, adopted);
    message_free(offers);

    struct job_statistics *statistics =
        metrics_job_statistics(&cache->node->metrics, cache->owner.name);
    statistics->staged = adopted->step;
    statistics->replicated = -1;
    statistics->durable =
        adopted->snapshot.len ? MIN(statistics->durable, adopted->step) : adopted->step;
}

void cache_flush(struct snapshot_cache *cache, struct waiter *waiter) {
    waiter->subject = cache;
    waiter->waiting = FOR_FLUSH;
    waiter->since_ms = now_ms();
    waiter->flush_number = cache_policy_request_flush(&cache->policy);
    cache_policy_advance(&cache->policy);
}

void cache_close(struct caches *caches, const struct root *root, const struct member *member,
                 bool clean, struct reply_callback reply) {
    struct snapshot_cache *cache = cache_find(caches, root->device, root->inode);
    /* The owner is compared by name, since the job may have rejoined since it claimed the cache. */
    if (!cache ||
        !member_is_named(member, span_of(cache->owner.name), buffer_span(&cache->owner.attempt))) {
        reply_send(reply, -1, NULL, NULL);
        return;
    }
    cache_policy_close(&cache->policy, clean);
    struct waiter *waiter = waiter_add(&caches->node->waiters, cache, reply);
    if (waiter)
        waiter->waiting = FOR_FLUSH;
    cache_policy_advance(&cache->policy);
}

bool cache_awaits_coordinator(const struct snapshot_cache *cache) {
    return !cache_policy_is_live(&cache->policy) ||
           waiters_next(&cache->node->waiters, cache, NULL);
}

static void limit_waiting(struct snapshot_cache *cache, uint64_t now) {
    struct waiter *waiter, *next;
    WAITERS_FOREACH(waiter, &cache->node->waiters, cache, next) {
        if (now < MAX(waiter->since_ms, cache->progress_ms) + cache->owner.timeout_ms)
            continue;
        struct error err;
        error_format(&err, -ETIMEDOUT, 0,
                     "the flush to %s made no progress for %s; check the storage, or raise "
                     "DCPD_TIMEOUT",
                     cache->root.store->path, show_duration(cache->owner.timeout_ms).text);
        cache_answer(cache, waiter, &err);
    }
}

static void expire(struct snapshot_cache *cache) {
    const struct snapshot *newest = snapshots_newest(&cache->policy);
    if (cache_policy_has_unflushed(&cache->policy))
        log_about(LOG_ERR, about_step(cache->owner.name, newest->step.step),
                  "step %" PRId64 " of %s is dropped without having reached storage",
                  newest->step.step, cache->root.store->path);
    snapshots_clear(&cache->policy);
}

/* Stops serving other nodes. Returns true once nothing uses the cache. */
static bool shut_down(struct snapshot_cache *cache) {
    snapshot_server_close(cache);
    flush_writers_tick(cache, UINT64_MAX);
    return !cache->users && TAILQ_EMPTY(&cache->writers) && TAILQ_EMPTY(&cache->offered);
}

void caches_tick(struct caches *caches) {
    uint64_t now = now_ms();
    struct snapshot_cache *cache, *next;
    TAILQ_FOREACH_SAFE(cache, &caches->all, link, next) {
        metrics_note_use(&caches->node->metrics, cache->owner.name);
        limit_waiting(cache, now);
        snapshot_server_tick(cache);
        flush_writers_tick(cache, now);
        if (cache_policy_tick(&cache->policy))
            expire(cache);
        if (cache_policy_is_idle(&cache->policy) && TAILQ_EMPTY(&cache->policy.snapshots) &&
            shut_down(cache)) {
            fd_store_remove_root(cache);
            cache_free(cache);
        }
    }
}

bool caches_in_flight(const struct caches *caches) {
    const struct snapshot_cache *cache;
    TAILQ_FOREACH(cache, &caches->all, link)
        if (!cache_policy_is_idle(&cache->policy))
            return true;
    return false;
}

void caches_evict(struct caches *caches) {
    struct snapshot_cache *cache;
    TAILQ_FOREACH(cache, &caches->all, link)
        if (cache->policy.member ? TAILQ_EMPTY(&cache->offered)
                                 : cache_policy_is_idle(&cache->policy))
            snapshots_evict(&cache->policy);
}

void caches_stop(struct caches *caches) {
    struct snapshot_cache *cache;
    TAILQ_FOREACH(cache, &caches->all, link)
        cache_policy_stop(&cache->policy);
}

void caches_close(struct caches *caches) {
    struct snapshot_cache *cache, *next;
    TAILQ_FOREACH_SAFE(cache, &caches->all, link, next) {
        if (!shut_down(cache))
            continue;
        caches->node->lost_a_step |=
            cache->policy.flush_error.code && cache_policy_has_unflushed(&cache->policy);
        fd_store_leave(cache);
        expire(cache);
        cache_free(cache);
    }
}
