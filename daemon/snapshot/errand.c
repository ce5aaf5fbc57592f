/* What a vault answers, to another node or to its own threads. */
#include <inttypes.h>

#include "daemon/snapshot/depot.h"
#include "daemon/snapshot/shelf.h"
#include "daemon/snapshot/writing.h"

static int describe(const struct snapshot *snapshot, const Pb__Ask *ask, Pb__Inventory *inventory,
                    struct error *err) {
    inventory->holdings = new_array(1, sizeof *inventory->holdings);
    struct selection selection = {.ranks = ask->ranks, .count = ask->n_ranks};
    if (!inventory->holdings || !(*inventory->holdings = snapshot_describe(snapshot, selection)))
        return error_memory(err);
    inventory->n_holdings = 1;
    return 0;
}

static int lend(struct errand *errand, const struct snapshot *snapshot, struct error *err) {
    const Pb__Ask *ask = errand->ask;
    struct piece *piece = ask->n_ranks == 1 ? snapshot_piece(snapshot, *ask->ranks) : NULL;
    if (!piece || !ask->size || ask->offset > piece->size || ask->size > piece->size - ask->offset)
        return error_set(err, -ERANGE, "it has no such bytes of step %" PRId64,
                         snapshot->step.step);
    errand->piece = piece_ref(piece);
    return 0;
}

static int serve(struct errand *errand, Pb__Answer *answer, struct error *err) {
    struct vault *vault = errand->vault;
    const Pb__Ask *ask = errand->ask;
    struct step_id step = step_from_message(ask->step);
    const struct snapshot *snapshot = shelf_find(vault, step.id);
    if (ask->kind == PB__ASK__KIND__LIST)
        return shelf_list(vault, answer->inventory) ? 0 : error_memory(err);
    if (ask->kind == PB__ASK__KIND__NOTE) {
        shelf_note_durable(vault, step);
        if (!vault->job)
            shelf_mark_spare(vault);
        return 0;
    }
    if (ask->kind == PB__ASK__KIND__WRITE)
        return writing_ask(vault, snapshot, ask, answer, err);
    if (!snapshot)
        return error_set(err, -ENOENT, "it no longer has step %" PRId64, step.step);
    return ask->kind == PB__ASK__KIND__READ ? lend(errand, snapshot, err)
                                            : describe(snapshot, ask, answer->inventory, err);
}

static void answer_on_loop(void *context) {
    struct errand *errand = context;
    Pb__Inventory inventory = PB__INVENTORY__INIT;
    Pb__Answer answer = PB__ANSWER__INIT;
    Pb__Failure failure;
    struct error err;
    answer.inventory = &inventory;
    if (serve(errand, &answer, &err) < 0) {
        failure = error_to_message(&err);
        answer.failure = &failure;
    }
    errand->answer = message_copy(&answer);
    inventory_clear(&inventory);
}

void errand_run(struct errand *errand) {
    work_on_loop(errand->vault->daemon->workers, answer_on_loop, errand);
}

static void give_back(void *piece) {
    piece_unref(piece);
}

void errand_end(struct errand *errand) {
    if (errand->piece)
        work_on_loop(errand->vault->daemon->workers, give_back, errand->piece);
    message_free(errand->answer);
}
