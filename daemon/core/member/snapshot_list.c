#include "daemon/core/member/snapshot_list.h"

struct snapshot *snapshots_find(const struct cache_policy *cache, struct checkpoint_id id) {
    struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &cache->snapshots, link)
        if (checkpoint_id_equal(snapshot->step.id, id))
            break;
    return snapshot;
}

struct snapshot *snapshots_newest(const struct cache_policy *cache) {
    struct snapshot *snapshot, *newest = NULL;
    TAILQ_FOREACH(snapshot, &cache->snapshots, link)
        if (!snapshot->pending)
            newest = snapshot;
    return newest;
}

/* Snapshots may arrive out of order: a save to slow storage may be overtaken by the snapshots after
 * it, and the fd store keeps no order. */
static bool comes_after(const struct cache_policy *cache, struct step_id held,
                        struct step_id step) {
    if (checkpoint_id_same_attempt(held.id, step.id))
        return held.id.save > step.id.save;
    return !cache->member && held.step > step.step;
}

struct snapshot *snapshots_add(struct cache_policy *cache, struct step_id step,
                               uint32_t world_size) {
    struct snapshot *snapshot = malloc(sizeof *snapshot), *later;
    if (!snapshot)
        return NULL;
    *snapshot = (struct snapshot){
        .step = step, .world_size = world_size, .lineage.base = NO_STEP, .pending = true};
    TAILQ_FOREACH(later, &cache->snapshots, link)
        if (comes_after(cache, later->step, step))
            break;
    if (later)
        TAILQ_INSERT_BEFORE(later, snapshot, link);
    else
        TAILQ_INSERT_TAIL(&cache->snapshots, snapshot, link);
    return snapshot;
}

void snapshots_update(struct cache_policy *cache, struct snapshot *snapshot) {
    snapshot->pending = false;
    cache->host->snapshot_changed(cache, snapshot);
}

/* The host gets them all at once, after they have left the list. Freeing their memory may grant
 * requests that go on to change the list. */
static void drop_where(struct cache_policy *cache,
                       bool (*goes)(const struct snapshot *, const void *), const void *context) {
    struct snapshot_list dropped = TAILQ_HEAD_INITIALIZER(dropped);
    struct snapshot *snapshot, *next;
    TAILQ_FOREACH_SAFE(snapshot, &cache->snapshots, link, next) {
        if (goes && !goes(snapshot, context))
            continue;
        TAILQ_REMOVE(&cache->snapshots, snapshot, link);
        TAILQ_INSERT_TAIL(&dropped, snapshot, link);
    }
    cache->host->free_snapshots(cache, &dropped);
}

static bool is_same(const struct snapshot *snapshot, const void *other) {
    return snapshot == other;
}

void snapshots_drop(struct cache_policy *cache, struct snapshot *snapshot) {
    drop_where(cache, is_same, snapshot);
}

void snapshots_clear(struct cache_policy *cache) {
    drop_where(cache, NULL, NULL);
}

void snapshots_mark_evictable(struct cache_policy *cache) {
    struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &cache->snapshots, link)
        snapshot->evictable = true;
}

static bool is_evictable(const struct snapshot *snapshot, const void *context) {
    (void)context;
    return snapshot->evictable;
}

void snapshots_evict(struct cache_policy *cache) {
    drop_where(cache, is_evictable, NULL);
}

static bool is_unlisted(const struct snapshot *snapshot, const void *context) {
    const Pb__Keep *keep = context;
    for (size_t i = 0; i < keep->n_kept; i++)
        if (step_is(step_from_message(keep->kept[i]), snapshot->step))
            return false;
    return snapshot->inherited ? !keep->inherited : !snapshot->pending;
}

void snapshots_keep_only(struct cache_policy *cache, const Pb__Keep *keep) {
    drop_where(cache, is_unlisted, keep);
}

static bool is_before(const struct snapshot *snapshot, const void *durable) {
    return snapshot->step.step < ((const struct step_id *)durable)->step;
}

void snapshots_note_durable(struct cache_policy *cache, struct step_id durable) {
    if (durable.step >= cache->durable.step)
        cache->durable = durable;
    cache->host->note_durable(cache, durable);
    struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &cache->snapshots, link) {
        if (snapshot->step.step < durable.step || snapshot->lineage.base.step > durable.step)
            continue;
        snapshot->durable = step_is(snapshot->step, durable);
        snapshot->lineage.base = durable;
        if (!snapshot->pending)
            snapshots_update(cache, snapshot);
    }
    /* While there is a job, its coordinator says what to drop. */
    if (!cache->member)
        drop_where(cache, is_before, &durable);
}

void snapshots_note_flushed(struct cache_policy *cache, struct step_id durable) {
    snapshots_note_durable(cache, durable);
    if (!cache->member)
        snapshots_mark_evictable(cache);
}

/* The loaded snapshot itself if it is safe from the loss of a node, or else the newest older one
 * that is. Sets *durable to whether the loaded one is on storage. */
static struct step_id choose_fallback(const Pb__Offers *offers, struct step_id loaded,
                                      bool *durable) {
    bool passed = false;
    for (size_t i = 0; offers && i < offers->n_offers; i++) {
        const Pb__Offer *offer = offers->offers[i];
        struct step_id step = step_from_message(offer->step);
        if (!offer->in_memory)
            continue;
        if (!passed && (passed = checkpoint_id_equal(step.id, loaded.id)))
            *durable = offer->durable;
        if (passed && (*durable || offer->redundant))
            return step;
    }
    return NO_STEP;
}

void snapshots_adopt(struct cache_policy *cache, const Pb__Offers *offers,
                     const Pb__RootCall *adopted) {
    struct step_id chosen = {.step = adopted->step};
    bool from_memory = checkpoint_id_read(&chosen.id, from_binary(adopted->snapshot));
    cache->durable = from_memory ? NO_STEP : chosen;
    cache->replicated = NO_STEP;

    bool durable = false;
    struct step_id loaded = from_memory ? chosen : NO_STEP;
    struct step_id fallback = choose_fallback(offers, loaded, &durable);
    Pb__Step steps[] = {step_to_message(&loaded), step_to_message(&fallback)};
    Pb__Keep keep = PB__KEEP__INIT;
    keep.kept = (Pb__Step *[]){&steps[0], &steps[1]};
    keep.n_kept = COUNT_OF(steps);
    snapshots_keep_only(cache, &keep);

    struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &cache->snapshots, link) {
        snapshot->inherited = true;
        snapshot->evictable = durable;
    }
    if (durable)
        snapshots_note_durable(cache, loaded);
}

bool snapshots_list(const struct cache_policy *cache, Pb__Inventory *inventory) {
    size_t count = 0;
    const struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &cache->snapshots, link)
        count++;
    pb__inventory__init(inventory);
    inventory->snapshots = new_array(count, sizeof *inventory->snapshots);
    if (!inventory->snapshots)
        return false;
    /* Pending snapshots are listed too. If some node has the manifest of one, it is complete, and
     * only the order that says so was lost. */
    TAILQ_FOREACH(snapshot, &cache->snapshots, link) {
        Pb__HeldSnapshot *held = snapshot_describe(snapshot, (struct selection){.brief = true});
        if (!held)
            return false;
        inventory->snapshots[inventory->n_snapshots++] = held;
    }
    return true;
}

void inventory_clear(Pb__Inventory *inventory) {
    for (size_t i = 0; i < inventory->n_snapshots; i++)
        message_free(inventory->snapshots[i]);
    free(inventory->snapshots);
}
