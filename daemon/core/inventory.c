#include "daemon/core/inventory.h"

Pb__Step step_to_message(const struct step_id *step) {
    Pb__Step message = PB__STEP__INIT;
    message.step = step->step;
    message.id = to_binary(checkpoint_id_span(&step->id));
    return message;
}

struct step_id step_from_message(const Pb__Step *message) {
    struct step_id step = {.step = message ? message->step : -1};
    if (message)
        checkpoint_id_read(&step.id, from_binary(message->id));
    return step;
}

struct lineage lineage_from_message(const Pb__Lineage *message) {
    return message ? (struct lineage){message->root, step_from_message(message->basis)}
                   : (struct lineage){0, NO_STEP};
}

/* A snapshot while its buffers are being counted. */
struct buffer_count {
    struct complete_snapshot snapshot;
    uint8_t *copies;
};

typedef VEC(struct buffer_count) vec_counts;

static struct buffer_count *find_count(vec_counts *counts, const Pb__HeldSnapshot *held) {
    struct step_id step = step_from_message(held->step);
    for (size_t i = 0; i < counts->count; i++)
        if (step_is(counts->at[i].snapshot.step, step) &&
            counts->at[i].snapshot.world_size == held->world_size)
            return &counts->at[i];
    size_t buffers = held->world_size + (size_t)1;
    struct buffer_count count = {
        {step, {0, NO_STEP}, held->world_size, new_array(buffers, sizeof(uint32_t)), false},
        new_array(buffers, sizeof *count.copies)};
    if (count.snapshot.holders && count.copies && vec_push(counts, count))
        return vec_last(counts);
    free(count.snapshot.holders);
    free(count.copies);
    return NULL;
}

static void add_holder(struct buffer_count *count, const Pb__HeldSnapshot *held, uint32_t holder) {
    struct complete_snapshot *snapshot = &count->snapshot;
    /* Holders learn of a newer base at different times. */
    struct lineage lineage = lineage_from_message(held->lineage);
    if (held->lineage &&
        (!snapshot->lineage.root || lineage.base.step > snapshot->lineage.base.step))
        snapshot->lineage = lineage;
    for (size_t i = 0; i < held->n_buffers; i++) {
        uint32_t rank = held->buffers[i]->rank;
        if (rank > snapshot->world_size)
            continue;
        if (!count->copies[rank] || !held->buffers[i]->replica)
            snapshot->holders[rank] = holder;
        count->copies[rank] = MIN(count->copies[rank] + 1, 2);
    }
}

static int compare_newest_first(const void *left, const void *right) {
    const struct step_id *a = &((const struct complete_snapshot *)left)->step;
    const struct step_id *b = &((const struct complete_snapshot *)right)->step;
    return a->step != b->step ? COMPARE(b->step, a->step) : COMPARE(b->id.save, a->id.save);
}

bool inventory_find_complete(vec_complete_snapshots *complete, Pb__Inventory *const *inventories,
                             size_t count) {
    vec_counts counts = {0};
    bool ok = true;
    for (uint32_t holder = 0; holder < count; holder++) {
        for (size_t i = 0; ok && inventories[holder] && i < inventories[holder]->n_snapshots; i++) {
            const Pb__HeldSnapshot *held = inventories[holder]->snapshots[i];
            if (held->world_size > MAX_RANKS)
                continue;
            struct buffer_count *count = find_count(&counts, held);
            if ((ok = count))
                add_holder(count, held, holder);
        }
    }
    for (size_t i = 0; i < counts.count; i++) {
        struct buffer_count *count = &counts.at[i];
        size_t buffers = count->snapshot.world_size + (size_t)1;
        count->snapshot.redundant = !memchr(count->copies, 1, buffers);
        if (memchr(count->copies, 0, buffers) || !(ok = ok && vec_push(complete, count->snapshot)))
            free(count->snapshot.holders);
        free(count->copies);
    }
    vec_free(&counts);
    if (complete->count)
        qsort(complete->at, complete->count, sizeof *complete->at, compare_newest_first);
    return ok;
}

void complete_snapshots_free(vec_complete_snapshots *complete) {
    for (size_t i = 0; i < complete->count; i++)
        free(complete->at[i].holders);
    vec_free(complete);
}

bool snapshot_is_current(const struct complete_snapshot *snapshot, uint64_t root_id,
                         const vec_steps *stored) {
    struct step_id base = snapshot->lineage.base;
    bool base_is_stored = base.step < 0;
    for (size_t i = 0; i < stored->count; i++) {
        const struct stored_step *at = &stored->at[i];
        if (at->step == base.step)
            base_is_stored |= at->kind == STEP_UNREADABLE ||
                              (at->kind != STEP_ABSENT && checkpoint_id_equal(at->id, base.id));
        /* After a later commit, retention may have removed the base before the lineage was
         * updated. */
        if (at->step >= base.step && at->step <= snapshot->step.step && at->kind == STEP_NATIVE)
            base_is_stored |= checkpoint_id_same_attempt(at->id, snapshot->step.id);
    }
    return base_is_stored && root_id && snapshot->lineage.root == root_id;
}

struct step_id snapshot_overtaken_by(const struct complete_snapshot *snapshot,
                                     const vec_steps *stored) {
    for (size_t i = stored->count; i-- && stored->at[i].step >= snapshot->step.step;) {
        const struct stored_step *at = &stored->at[i];
        if (at->kind == STEP_NATIVE && checkpoint_id_same_attempt(at->id, snapshot->step.id) &&
            at->id.save >= snapshot->step.id.save)
            return (struct step_id){at->step, at->id};
    }
    return NO_STEP;
}

struct flush_choice inventory_choose_flush(const vec_complete_snapshots *complete, int64_t up_to,
                                           uint64_t root_id, const vec_steps *stored) {
    struct flush_choice none = {NULL, NO_STEP, -1};
    for (size_t i = 0; i < complete->count; i++) {
        const struct complete_snapshot *next = &complete->at[i];
        if (next->step.step > up_to)
            continue;
        struct step_id durable = snapshot_overtaken_by(next, stored);
        if (durable.step >= 0)
            return (struct flush_choice){NULL, durable, -1};
        if (snapshot_is_current(next, root_id, stored))
            return (struct flush_choice){next, next->step, -1};
        none.outdated = next->step.step;
    }
    return none;
}
