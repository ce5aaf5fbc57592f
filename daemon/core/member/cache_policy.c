#include "daemon/core/member/cache_policy.h"

#include "daemon/core/member/snapshot_list.h"

enum {
    RETRY_MS = 30000
};

void cache_policy_init(struct cache_policy *cache, const struct cache_host *host, size_t ranks,
                       uint64_t linger_ms) {
    *cache = (struct cache_policy){.host = host,
                                   .phase = CACHE_ORPHANED,
                                   .ranks = ranks,
                                   .durable = NO_STEP,
                                   .replicated = NO_STEP,
                                   .linger_ms = linger_ms,
                                   .expires_ms = host->now_ms() + linger_ms};
    TAILQ_INIT(&cache->snapshots);
}

bool cache_policy_is_live(const struct cache_policy *cache) {
    const struct member *member = cache->member;
    return cache->phase == CACHE_IN_USE && !member->interrupted && !member_has_lost_rank(member) &&
           !member_is_broken(member);
}

bool cache_policy_has_unflushed(const struct cache_policy *cache) {
    const struct snapshot *newest = snapshots_newest(cache);
    return newest && !newest->durable && newest->step.step >= cache->durable.step;
}

/* Unless it is asked to, only a node that has a manifest leads a flush. Otherwise every node would
 * wait for the lease. */
static bool owes_flush(const struct cache_policy *cache, struct cache_activity activity) {
    bool leads = activity.stopping || activity.awaited;
    const struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &cache->snapshots, link)
        leads |= snapshot_has_manifest(snapshot);
    return leads && cache->phase == CACHE_ORPHANED && cache_policy_has_unflushed(cache);
}

bool cache_policy_is_idle(const struct cache_policy *cache) {
    struct cache_activity activity = cache->host->activity(cache);
    return !cache->member && !owes_flush(cache, activity) && !activity.maintaining &&
           !activity.leased && !activity.writing && !activity.awaited;
}

void cache_policy_claim(struct cache_policy *cache, struct member *member) {
    struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &cache->snapshots, link)
        snapshot->inherited = true;
    cache->phase = CACHE_IN_USE;
    cache->member = member;
    cache->ranks = member->ranks.count;
    cache->clean_closes = 0;
    cache->durable = cache->replicated = NO_STEP;
    cache->flush_error.code = 0;
    member->cache = cache;
}

static void detach(struct cache_policy *cache) {
    /* Whether a pending snapshot has become complete is for a later flush or resume to find out. */
    struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &cache->snapshots, link)
        if (snapshot->pending)
            snapshots_update(cache, snapshot);
    cache->host->detach(cache);
    cache->member->cache = NULL;
    cache->member = NULL;
    cache->phase = CACHE_ORPHANED;
    cache->expires_ms = cache->host->now_ms() + cache->linger_ms;
}

static uint64_t send_flush_wanted(struct cache_policy *cache, bool closing) {
    Pb__FlushWanted wanted = PB__FLUSH_WANTED__INIT;
    wanted.number = ++cache->flush_requests;
    wanted.closing = closing;
    member_send(cache->member, REPORT(0, FLUSH_WANTED, flush_wanted, &wanted));
    return wanted.number;
}

static void begin_closing(struct cache_policy *cache) {
    if (cache->phase != CACHE_IN_USE)
        return;
    cache->phase = CACHE_CLOSING;
    cache->closing_request = send_flush_wanted(cache, true);
}

void cache_policy_advance(struct cache_policy *cache) {
    if (cache->member && cache->member->coordinator_lost)
        detach(cache);
    if (cache->member && member_is_broken(cache->member))
        begin_closing(cache);
    cache->host->renew_lease(cache);
    if (cache->member)
        return;
    struct cache_activity activity = cache->host->activity(cache);
    if (activity.maintaining)
        return;
    if (owes_flush(cache, activity)) {
        cache->host->flush(cache, INT64_MAX);
        return;
    }
    if (cache->host->release_lease(cache))
        return;
    bool released = cache->clean_closes == cache->ranks && !cache->flush_error.code;
    if (released) {
        snapshots_clear(cache);
        cache->clean_closes = 0;
    }
    cache->host->idle(cache, released);
}

void cache_policy_keep(struct cache_policy *cache, const Pb__Keep *keep) {
    struct snapshot *ended = snapshots_find(cache, step_from_message(keep->ended).id);
    if (ended)
        snapshots_update(cache, ended);
    if (keep->durable)
        snapshots_note_durable(cache, step_from_message(keep->durable));
    cache->replicated = step_from_message(keep->replicated);
    cache->host->note_replicated(cache);
    snapshots_keep_only(cache, keep);
    if (keep->replicate)
        cache->host->replicate(cache, step_from_message(keep->replicate), keep->replicas);
}

void cache_policy_replicated(struct cache_policy *cache, struct step_id step,
                             const struct error *err) {
    Pb__Step message = step_to_message(&step);
    Pb__Failure failure;
    Pb__Replicated replicated = PB__REPLICATED__INIT;
    replicated.step = &message;
    replicated.failure = optional_failure(err, &failure);
    member_send(cache->member, REPORT(0, REPLICATED, replicated, &replicated));
}

/* After a flush that has succeeded, each snapshot is durable, outdated or incomplete. */
static void note_last_flush(struct cache_policy *cache, const struct error *err) {
    cache->phase = CACHE_FLUSH_TRIED;
    cache->flush_error = *err;
    cache->retry_ms = cache->host->now_ms() + RETRY_MS;
    if (!err->code)
        snapshots_mark_evictable(cache);
}

void cache_policy_flush_ended(struct cache_policy *cache, struct step_id durable,
                              const struct error *err) {
    if (!cache->member) {
        note_last_flush(cache, err);
        return;
    }
    Pb__Step step = step_to_message(&durable);
    Pb__Failure failure;
    Pb__FlushEnded ended = PB__FLUSH_ENDED__INIT;
    ended.durable = &step;
    ended.failure = optional_failure(err, &failure);
    member_send(cache->member, REPORT(0, FLUSH_ENDED, flush_ended, &ended));
}

void cache_policy_receive_flushed(struct cache_policy *cache, const Pb__Flushed *flushed) {
    struct error err = optional_error(flushed->failure);
    if (flushed->number)
        cache->host->flush_answered(cache, flushed->number, &err);
    if (flushed->closing ||
        (cache->phase == CACHE_CLOSING && flushed->number >= cache->closing_request))
        detach(cache);
    if (flushed->closing)
        note_last_flush(cache, &err);
}

static void allow_another_flush(struct cache_policy *cache) {
    if (cache->phase == CACHE_FLUSH_TRIED)
        cache->phase = CACHE_ORPHANED;
}

uint64_t cache_policy_request_flush(struct cache_policy *cache) {
    allow_another_flush(cache);
    return cache_policy_is_live(cache) ? send_flush_wanted(cache, false) : 0;
}

void cache_policy_close(struct cache_policy *cache, bool clean) {
    cache->clean_closes += clean;
    begin_closing(cache);
}

bool cache_policy_tick(struct cache_policy *cache) {
    uint64_t now = cache->host->now_ms();
    if (cache->flush_error.code && now >= cache->retry_ms && !cache->host->activity(cache).stopping)
        allow_another_flush(cache);
    cache_policy_advance(cache);
    return now >= cache->expires_ms && cache_policy_is_idle(cache);
}

void cache_policy_stop(struct cache_policy *cache) {
    if (cache->flush_error.code)
        allow_another_flush(cache);
}
