#include "daemon/snapshot/shelf.h"

#include "daemon/snapshot/custody.h"
#include "daemon/snapshot/maintenance.h"

struct snapshot *shelf_find(const struct vault *vault, struct checkpoint_id id) {
    struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &vault->shelf, link)
        if (checkpoint_id_equal(snapshot->step.id, id))
            break;
    return snapshot;
}

struct snapshot *shelf_newest(const struct vault *vault) {
    struct snapshot *snapshot, *newest = NULL;
    TAILQ_FOREACH(snapshot, &vault->shelf, link)
        if (!snapshot->pending)
            newest = snapshot;
    return newest;
}

/* A save to slow storage may be overtaken by the snapshots after it, and the descriptor store keeps
 * no order. */
static bool comes_after(const struct vault *vault, struct step_id held, struct step_id step) {
    if (checkpoint_id_same_attempt(held.id, step.id))
        return held.id.save > step.id.save;
    return !vault->job && held.step > step.step;
}

struct snapshot *shelf_add(struct vault *vault, struct step_id step, uint32_t world_size) {
    struct snapshot *snapshot = malloc(sizeof *snapshot), *later;
    if (!snapshot)
        return NULL;
    *snapshot = (struct snapshot){
        .step = step, .world_size = world_size, .label.base = NO_STEP, .pending = true};
    TAILQ_FOREACH(later, &vault->shelf, link)
        if (comes_after(vault, later->step, step))
            break;
    if (later)
        TAILQ_INSERT_BEFORE(later, snapshot, link);
    else
        TAILQ_INSERT_TAIL(&vault->shelf, snapshot, link);
    return snapshot;
}

bool shelf_put(struct snapshot *snapshot, struct piece *piece) {
    if (piece && vec_push(&snapshot->pieces, piece))
        return true;
    piece_unref(piece);
    return false;
}

void shelf_settle(struct vault *vault, struct snapshot *snapshot) {
    snapshot->pending = false;
    for (size_t i = 0; i < snapshot->pieces.count; i++)
        if (snapshot->pieces.at[i]->staging)
            snapshot->pieces.at[i]->staging->kept = true;
    custody_store(vault, snapshot);
}

void shelf_drop(struct vault *vault, struct snapshot *snapshot) {
    custody_remove(snapshot);
    TAILQ_REMOVE(&vault->shelf, snapshot, link);
    staging_pool_pause(&vault->daemon->staging_pool);
    snapshot_empty(snapshot);
    free(snapshot);
    staging_pool_resume(&vault->daemon->staging_pool);
}

/* Requests for the freed staging buffers wait until all are free, and so do not change the shelf
 * meanwhile.
 */
static void drop_where(struct vault *vault, bool (*goes)(const struct snapshot *, const void *),
                       const void *context) {
    struct snapshot *snapshot, *next;
    staging_pool_pause(&vault->daemon->staging_pool);
    TAILQ_FOREACH_SAFE(snapshot, &vault->shelf, link, next)
        if (!goes || goes(snapshot, context))
            shelf_drop(vault, snapshot);
    staging_pool_resume(&vault->daemon->staging_pool);
}

void shelf_clear(struct vault *vault) {
    drop_where(vault, NULL, NULL);
}

void shelf_mark_spare(struct vault *vault) {
    struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &vault->shelf, link)
        snapshot->spare = true;
}

static bool is_spare(const struct snapshot *snapshot, const void *context) {
    (void)context;
    return snapshot->spare;
}

void shelf_drop_spare(struct vault *vault) {
    drop_where(vault, is_spare, NULL);
}

static bool is_unlisted(const struct snapshot *snapshot, const void *context) {
    const Pb__Keeping *keeping = context;
    for (size_t i = 0; i < keeping->n_kept; i++)
        if (step_is(step_from_message(keeping->kept[i]), snapshot->step))
            return false;
    return snapshot->inherited ? !keeping->inherited : !snapshot->pending;
}

void shelf_keep(struct vault *vault, const Pb__Keeping *keeping) {
    drop_where(vault, is_unlisted, keeping);
}

static bool is_before(const struct snapshot *snapshot, const void *durable) {
    return snapshot->step.step < ((const struct step_id *)durable)->step;
}

void shelf_note_durable(struct vault *vault, struct step_id durable) {
    if (durable.step >= vault->durable.step)
        vault->durable = durable;
    maintenance_note_durable(vault->maintenance, durable);
    tally_flushed(&vault->daemon->tally, vault->tenant.name, durable.step);
    struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &vault->shelf, link) {
        if (snapshot->step.step < durable.step || snapshot->label.base.step > durable.step)
            continue;
        snapshot->durable = step_is(snapshot->step, durable);
        snapshot->label.base = durable;
        if (!snapshot->pending)
            shelf_settle(vault, snapshot);
    }
    /* In a job, that is for the coordinator to say. */
    if (!vault->job)
        drop_where(vault, is_before, &durable);
}

bool shelf_list(const struct vault *vault, Pb__Inventory *inventory) {
    size_t count = 0;
    const struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &vault->shelf, link)
        count++;
    pb__inventory__init(inventory);
    inventory->holdings = new_array(count, sizeof *inventory->holdings);
    if (!inventory->holdings)
        return false;
    /* Pending ones too: they lack only the news, if their manifest is anywhere. */
    TAILQ_FOREACH(snapshot, &vault->shelf, link) {
        Pb__Holding *holding = snapshot_describe(snapshot, (struct selection){.brief = true});
        if (!holding)
            return false;
        inventory->holdings[inventory->n_holdings++] = holding;
    }
    return true;
}

void inventory_clear(Pb__Inventory *inventory) {
    for (size_t i = 0; i < inventory->n_holdings; i++)
        message_free(inventory->holdings[i]);
    free(inventory->holdings);
}
