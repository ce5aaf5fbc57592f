#include "daemon/snapshot/cache_host.h"

#include "common/base/machine.h"
#include "common/format/root_names.h"
#include "daemon/snapshot/buffers.h"
#include "daemon/snapshot/fd_store.h"
#include "daemon/snapshot/flush_writer.h"
#include "daemon/snapshot/maintenance.h"
#include "daemon/snapshot/memory_store.h"
#include "daemon/snapshot/replication.h"
#include "daemon/snapshot/server.h"

void cache_answer(struct snapshot_cache *cache, struct waiter *waiter, const struct error *err) {
    int64_t step = cache->policy.durable.step;
    struct buffer path = {0};
    if (step >= 0)
        buffer_print(&path, "%s/%s", cache->root.store->path, step_name(step).text);
    waiter_answer(&cache->node->waiters, waiter, step, buffer_text(&path), err);
    buffer_free(&path);
}

static struct cache_activity activity(const struct cache_policy *policy) {
    const struct snapshot_cache *cache = cache_of(policy);
    return (struct cache_activity){.maintaining = !maintenance_idle(cache->maintenance),
                                   .leased = maintenance_lease(cache->maintenance) != NULL,
                                   .writing = flush_writers_busy(cache),
                                   .awaited =
                                       waiters_next(&cache->node->waiters, cache, NULL) != NULL,
                                   .stopping = cache->node->stopping};
}

static void snapshot_changed(struct cache_policy *policy, struct snapshot *snapshot) {
    for (size_t i = 0; i < snapshot->buffers.count; i++)
        if (snapshot->buffers.at[i]->staging)
            snapshot->buffers.at[i]->staging->kept = true;
    fd_store_add(cache_of(policy), snapshot);
}

/* The pool is paused so that a waiting request finds all of the freed buffers. */
static void free_snapshots(struct cache_policy *policy, struct snapshot_list *dropped) {
    struct staging_pool *pool = cache_of(policy)->caches->staging_pool;
    struct snapshot *snapshot, *next;
    staging_pool_pause(pool);
    TAILQ_FOREACH_SAFE(snapshot, dropped, link, next) {
        fd_store_remove(snapshot);
        snapshot_release_buffers(snapshot);
        free(snapshot);
    }
    staging_pool_resume(pool);
}

static void note_durable(struct cache_policy *policy, struct step_id durable) {
    struct snapshot_cache *cache = cache_of(policy);
    maintenance_note_durable(cache->maintenance, durable);
    metrics_flushed(&cache->node->metrics, cache->owner.name, durable.step);
}

static void note_replicated(struct cache_policy *policy) {
    struct snapshot_cache *cache = cache_of(policy);
    metrics_job_statistics(&cache->node->metrics, cache->owner.name)->replicated =
        policy->replicated.step;
}

static void set_servers(struct cache_policy *policy, const Pb__ServerList *servers) {
    snapshot_server_set_list(cache_of(policy), servers);
}

static void replicate(struct cache_policy *policy, struct step_id step, uint32_t count) {
    replication_fetch(cache_of(policy), step, count);
}

static void flush(struct cache_policy *policy, int64_t up_to) {
    maintenance_flush(cache_of(policy)->maintenance, up_to);
}

static void renew_lease(struct cache_policy *policy) {
    maintenance_renew_lease(cache_of(policy)->maintenance, now_ms());
}

static bool release_lease(struct cache_policy *policy) {
    return maintenance_release(cache_of(policy)->maintenance);
}

static void flush_answered(struct cache_policy *policy, uint64_t number, const struct error *err) {
    struct snapshot_cache *cache = cache_of(policy);
    struct waiter *waiter, *next;
    WAITERS_FOREACH(waiter, &cache->node->waiters, cache, next)
        if (waiter->flush_number && waiter->flush_number <= number)
            cache_answer(cache, waiter, err);
}

/* No coordinator will answer the waiters any more, so they wait until the cache is idle. */
static void detach(struct cache_policy *policy) {
    struct snapshot_cache *cache = cache_of(policy);
    struct waiter *waiter, *next;
    WAITERS_FOREACH(waiter, &cache->node->waiters, cache, next)
        waiter->flush_number = 0;
    staging_pool_disown(cache->caches->staging_pool, policy->member, IDLE_BUFFERS_MS);
    cache->coordinator_host = NULL;
    replication_cancel(cache);
    memory_stores_withdraw(cache);
}

static void idle(struct cache_policy *policy, bool released) {
    struct snapshot_cache *cache = cache_of(policy);
    if (released) {
        staging_pool_disown(cache->caches->staging_pool, NULL, 0);
        staging_pool_expire(cache->caches->staging_pool, now_ms());
    }
    struct waiter *waiter, *next;
    WAITERS_FOREACH(waiter, &cache->node->waiters, cache, next)
        cache_answer(cache, waiter, &policy->flush_error);
    cache->caches->changed(cache->caches->context);
}

const struct cache_host snapshot_cache_host = {.now_ms = now_ms,
                                               .activity = activity,
                                               .snapshot_changed = snapshot_changed,
                                               .free_snapshots = free_snapshots,
                                               .note_durable = note_durable,
                                               .note_replicated = note_replicated,
                                               .set_servers = set_servers,
                                               .replicate = replicate,
                                               .flush = flush,
                                               .renew_lease = renew_lease,
                                               .release_lease = release_lease,
                                               .flush_answered = flush_answered,
                                               .detach = detach,
                                               .idle = idle};
