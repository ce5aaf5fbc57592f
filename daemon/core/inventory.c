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
    struct complete_snapshot found;
    uint8_t *copies;
};

typedef VEC(struct buffer_count) vec_counts;

static struct buffer_count *find_count(vec_counts *counts, const Pb__HeldSnapshot *held) {
    struct step_id step = step_from_message(held->step);
    for (size_t i = 0; i < counts->count; i++)
        if (step_is(counts->at[i].found.step, step) &&
            counts->at[i].found.world_size == held->world_size)
            return &counts->at[i];
    size_t buffers = held->world_size + (size_t)1;
    struct buffer_count count = {
        {step, {0, NO_STEP}, held->world_size, new_array(buffers, sizeof(uint32_t)), false},
        new_array(buffers, sizeof *count.copies)};
    if (count.found.holders && count.copies && vec_push(counts, count))
        return vec_last(counts);
    free(count.found.holders);
    free(count.copies);
    return NULL;
}

static void count_in(struct buffer_count *count, const Pb__HeldSnapshot *held, uint32_t holder) {
    struct complete_snapshot *found = &count->found;
    /* Holders learn of a newer base at different times. */
    struct lineage lineage = lineage_from_message(held->lineage);
    if (held->lineage && (!found->lineage.root || lineage.base.step > found->lineage.base.step))
        found->lineage = lineage;
    for (size_t i = 0; i < held->n_buffers; i++) {
        uint32_t rank = held->buffers[i]->rank;
        if (rank > found->world_size)
            continue;
        if (!count->copies[rank] || !held->buffers[i]->replica)
            found->holders[rank] = holder;
        count->copies[rank] = MIN(count->copies[rank] + 1, 2);
    }
}

static int compare_found(const void *left, const void *right) {
    const struct step_id *a = &((const struct complete_snapshot *)left)->step;
    const struct step_id *b = &((const struct complete_snapshot *)right)->step;
    return a->step != b->step ? COMPARE(b->step, a->step) : COMPARE(b->id.save, a->id.save);
}

bool inventory_find_complete(vec_complete_snapshots *found, Pb__Inventory *const *inventories,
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
                count_in(count, held, holder);
        }
    }
    for (size_t i = 0; i < counts.count; i++) {
        struct buffer_count *count = &counts.at[i];
        size_t buffers = count->found.world_size + (size_t)1;
        count->found.redundant = !memchr(count->copies, 1, buffers);
        if (memchr(count->copies, 0, buffers) || !(ok = ok && vec_push(found, count->found)))
            free(count->found.holders);
        free(count->copies);
    }
    vec_free(&counts);
    if (found->count)
        qsort(found->at, found->count, sizeof *found->at, compare_found);
    return ok;
}

void complete_snapshots_free(vec_complete_snapshots *found) {
    for (size_t i = 0; i < found->count; i++)
        free(found->at[i].holders);
    vec_free(found);
}

bool snapshot_is_current(const struct complete_snapshot *found, uint64_t root_id,
                         const vec_steps *stored) {
    struct step_id base = found->lineage.base;
    bool based = base.step < 0;
    for (size_t i = 0; i < stored->count; i++) {
        const struct stored_step *at = &stored->at[i];
        if (at->step == base.step)
            based |= at->kind == STEP_UNREADABLE ||
                     (at->kind != STEP_ABSENT && checkpoint_id_equal(at->id, base.id));
        /* A later commit may have had the base removed before the label was brought up to date. */
        if (at->step >= base.step && at->step <= found->step.step && at->kind == STEP_NATIVE)
            based |= checkpoint_id_same_attempt(at->id, found->step.id);
    }
    return based && root_id && found->lineage.root == root_id;
}

struct step_id snapshot_overtaken_by(const struct complete_snapshot *found,
                                     const vec_steps *stored) {
    for (size_t i = stored->count; i-- && stored->at[i].step >= found->step.step;) {
        const struct stored_step *at = &stored->at[i];
        if (at->kind == STEP_NATIVE && checkpoint_id_same_attempt(at->id, found->step.id) &&
            at->id.save >= found->step.id.save)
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
