#include "daemon/core/coordinator/offers.h"

#include "daemon/core/inventory.h"

struct draft {
    Pb__Offer offer;
    Pb__Step step;
};

static int compare_drafts(const void *left, const void *right) {
    const struct draft *a = left, *b = right;
    if (a->step.step != b->step.step)
        return COMPARE(b->step.step, a->step.step);
    return a->offer.in_memory != b->offer.in_memory ? (a->offer.in_memory ? -1 : 1)
                                                    : COMPARE(a->step.id.data, b->step.id.data);
}

static bool read_stored(const Pb__RootJoin *join, vec_steps *stored) {
    for (size_t i = 0; i < join->n_stored; i++) {
        struct step_id step = step_from_message(join->stored[i]);
        enum step_kind kind = join->stored[i]->id.len ? STEP_NATIVE : STEP_UNREADABLE;
        if (!vec_push(stored, (struct stored_step){step.step, kind, step.id}))
            return false;
    }
    return true;
}

static Pb__Offers *list(const vec_complete_snapshots *complete, const Pb__RootJoin *join,
                        const vec_steps *stored, int64_t step) {
    size_t most = complete->count + stored->count, count = 0;
    struct draft *drafts = new_array(most, sizeof *drafts);
    Pb__Offers offers = PB__OFFERS__INIT;
    offers.offers = new_array(most, sizeof *offers.offers);
    for (size_t i = 0; drafts && i < complete->count; i++) {
        const struct complete_snapshot *next = &complete->at[i];
        struct step_id later = snapshot_overtaken_by(next, stored);
        bool durable = step_is(later, next->step);
        if (!snapshot_is_current(next, join->root_id, stored) ||
            (later.step == next->step.step && !durable))
            continue;
        struct draft *draft = &drafts[count++];
        *draft = (struct draft){PB__OFFER__INIT, step_to_message(&next->step)};
        draft->offer.in_memory = true;
        draft->offer.holders = next->holders;
        draft->offer.n_holders = next->world_size + (size_t)1;
        draft->offer.durable = durable;
        draft->offer.redundant = next->redundant;
    }
    for (size_t i = 0; drafts && i < stored->count; i++)
        drafts[count++] = (struct draft){PB__OFFER__INIT, *join->stored[i]};
    if (count)
        qsort(drafts, count, sizeof *drafts, compare_drafts);
    for (size_t i = 0; offers.offers && i < count; i++) {
        drafts[i].offer.step = &drafts[i].step;
        if (step < 0 || drafts[i].step.step == step)
            offers.offers[offers.n_offers++] = &drafts[i].offer;
    }
    Pb__Offers *copy = drafts && offers.offers ? message_copy(&offers) : NULL;
    free(drafts);
    free(offers.offers);
    return copy;
}

int offers_make(Pb__Report *const *joined, size_t count, int64_t step, Pb__Offers **out,
                struct error *err) {
    Pb__Inventory **inventories = new_array(count, sizeof *inventories);
    for (size_t i = 0; inventories && i < count; i++)
        inventories[i] = joined[i]->joined->root->inventory;
    vec_complete_snapshots complete = {0};
    vec_steps stored = {0};
    bool ok = inventories && inventory_find_complete(&complete, inventories, count) &&
              read_stored(joined[0]->joined->root, &stored) &&
              (*out = list(&complete, joined[0]->joined->root, &stored, step));
    complete_snapshots_free(&complete);
    vec_free(&stored);
    free(inventories);
    return ok ? 0 : error_memory(err);
}
