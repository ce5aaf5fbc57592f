#include "daemon/snapshot/survey.h"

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

struct label label_from_message(const Pb__Label *message) {
    return message ? (struct label){message->root, step_from_message(message->basis)}
                   : (struct label){0, NO_STEP};
}

/* A snapshot while its pieces are being counted. */
struct tally {
    struct found found;
    uint8_t *copies;
};

typedef VEC(struct tally) vec_tallies;

static struct tally *tally_of(vec_tallies *tallies, const Pb__Holding *holding) {
    struct step_id step = step_from_message(holding->step);
    for (size_t i = 0; i < tallies->count; i++)
        if (step_is(tallies->at[i].found.step, step) &&
            tallies->at[i].found.world_size == holding->world_size)
            return &tallies->at[i];
    size_t pieces = holding->world_size + (size_t)1;
    struct tally tally = {
        {step, {0, NO_STEP}, holding->world_size, new_array(pieces, sizeof(uint32_t)), false},
        new_array(pieces, sizeof *tally.copies)};
    if (tally.found.holders && tally.copies && vec_push(tallies, tally))
        return vec_last(tallies);
    free(tally.found.holders);
    free(tally.copies);
    return NULL;
}

static void count_in(struct tally *tally, const Pb__Holding *holding, uint32_t holder) {
    struct found *found = &tally->found;
    /* Holders learn of a newer base at different times. */
    struct label label = label_from_message(holding->label);
    if (holding->label && (!found->label.root || label.base.step > found->label.base.step))
        found->label = label;
    for (size_t i = 0; i < holding->n_pieces; i++) {
        uint32_t rank = holding->pieces[i]->rank;
        if (rank > found->world_size)
            continue;
        if (!tally->copies[rank] || !holding->pieces[i]->replica)
            found->holders[rank] = holder;
        tally->copies[rank] = MIN(tally->copies[rank] + 1, 2);
    }
}

static int compare_found(const void *left, const void *right) {
    const struct step_id *a = &((const struct found *)left)->step;
    const struct step_id *b = &((const struct found *)right)->step;
    return a->step != b->step ? COMPARE(b->step, a->step) : COMPARE(b->id.save, a->id.save);
}

bool survey_take(vec_found *found, Pb__Inventory *const *inventories, size_t count) {
    vec_tallies tallies = {0};
    bool ok = true;
    for (uint32_t holder = 0; holder < count; holder++) {
        for (size_t i = 0; ok && inventories[holder] && i < inventories[holder]->n_holdings; i++) {
            const Pb__Holding *holding = inventories[holder]->holdings[i];
            if (holding->world_size > MAX_RANKS)
                continue;
            struct tally *tally = tally_of(&tallies, holding);
            if ((ok = tally))
                count_in(tally, holding, holder);
        }
    }
    for (size_t i = 0; i < tallies.count; i++) {
        struct tally *tally = &tallies.at[i];
        size_t pieces = tally->found.world_size + (size_t)1;
        tally->found.doubled = !memchr(tally->copies, 1, pieces);
        if (memchr(tally->copies, 0, pieces) || !(ok = ok && vec_push(found, tally->found)))
            free(tally->found.holders);
        free(tally->copies);
    }
    vec_free(&tallies);
    if (found->count)
        qsort(found->at, found->count, sizeof *found->at, compare_found);
    return ok;
}

void survey_free(vec_found *found) {
    for (size_t i = 0; i < found->count; i++)
        free(found->at[i].holders);
    vec_free(found);
}

bool found_counts(const struct found *found, uint64_t root_id, const vec_steps *stored) {
    struct step_id base = found->label.base;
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
    return based && root_id && found->label.root == root_id;
}

struct step_id found_overtaken_by(const struct found *found, const vec_steps *stored) {
    for (size_t i = stored->count; i-- && stored->at[i].step >= found->step.step;) {
        const struct stored_step *at = &stored->at[i];
        if (at->kind == STEP_NATIVE && checkpoint_id_same_attempt(at->id, found->step.id) &&
            at->id.save >= found->step.id.save)
            return (struct step_id){at->step, at->id};
    }
    return NO_STEP;
}
