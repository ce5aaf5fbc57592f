/* The report with which a member joins a round. */
#include "daemon/core/member/member.h"
#include "daemon/core/member/snapshot_list.h"

/* The caller frees *steps and join->stored. Returns false if memory runs out. */
static bool list_stored(const vec_steps *stored, Pb__RootJoin *join, Pb__Step **steps) {
    *steps = new_array(stored->count, sizeof **steps);
    join->stored = new_array(stored->count, sizeof *join->stored);
    for (size_t i = 0; *steps && join->stored && i < stored->count; i++) {
        Pb__Step *step = &(*steps)[i];
        pb__step__init(step);
        step->step = stored->at[i].step;
        if (stored->at[i].kind != STEP_UNREADABLE)
            step->id = to_binary(checkpoint_id_span(&stored->at[i].id));
        if (stored->at[i].kind != STEP_ABSENT)
            join->stored[join->n_stored++] = step;
    }
    return *steps && join->stored;
}

bool member_round_join(struct member_round *round, Pb__Joined joined, struct root_facts facts) {
    Pb__Inventory inventory = PB__INVENTORY__INIT;
    Pb__Step *steps = NULL;
    bool ok = true;
    joined.path = to_binary(round->path);
    joined.is_load = round->kind != KIND_SAVE;
    joined.root = round->root ? &facts.join : NULL;
    facts.join.call = (Pb__RootCall *)round->root;
    if (member_round_has_action(round, PB__ROOT_CALL__ACTION__FIND)) {
        facts.join.inventory = &inventory;
        ok = (!member_round_claims_root(round) ||
              snapshots_list(round->member->cache, &inventory)) &&
             list_stored(facts.stored, &facts.join, &steps);
    }
    if (ok)
        member_send(round->member, REPORT(round->sequence, JOINED, joined, &joined));
    inventory_clear(&inventory);
    free(facts.join.stored);
    free(steps);
    return ok;
}
