#include "daemon/snapshot/caller.h"

#include "daemon/snapshot/depot.h"

struct caller caller_make(struct vault *vault, const Pb__Roster *roster, uint32_t to,
                          uint64_t silence_ms, const atomic_bool *cancelled) {
    return (struct caller){vault, roster, to, {-1, NULL, silence_ms, cancelled}};
}

void caller_close(struct caller *caller) {
    conduit_close(&caller->conduit);
}

static bool is_own(const struct caller *caller) {
    return caller->to == caller->roster->own;
}

static int blame(struct caller *caller, struct error *err) {
    const Pb__Roster *roster = caller->roster;
    caller_close(caller);
    if (!is_own(caller) && caller->to < roster->n_ports)
        error_prefix(err, "the dcpd at %s, port %u", roster->hosts[caller->to],
                     roster->ports[caller->to]);
    return error_code(err);
}

static int exchange(struct caller *caller, const Pb__Ask *ask, Pb__Answer **answer,
                    struct error *err) {
    struct conduit *conduit = &caller->conduit;
    int r = conduit->socket < 0 ? conduit_dial(conduit, caller->roster, caller->to, err) : 0;
    if (r == 0)
        r = conduit_send_message(conduit, ask, err);
    return r < 0
               ? r
               : conduit_receive_message(conduit, &pb__answer__descriptor, FRAME_MAX, answer, err);
}

/* This node's own bytes go to `data`; another's are yet to be received. */
static int ask_into(struct caller *caller, Pb__Ask ask, struct step_id step, uint8_t *data,
                    Pb__Answer **out, struct error *err) {
    Pb__Step message = step_to_message(&step);
    ask.step = &message;
    ask.key = caller->roster->key;
    Pb__Answer *answer = NULL;
    int r = 0;
    if (is_own(caller)) {
        struct errand errand = {caller->vault, &ask, NULL, NULL};
        errand_run(&errand);
        if (errand.piece && data)
            memcpy(data, errand.piece->staging->data + ask.offset, ask.size);
        answer = errand.answer;
        errand.answer = NULL;
        errand_end(&errand);
    } else {
        r = exchange(caller, &ask, &answer, err);
    }
    if (r == 0 && (!answer || answer->failure || !answer->inventory))
        r = answer ? error_from_message(answer->failure, err) : error_memory(err);
    if (r == 0 && out)
        *out = answer;
    else
        message_free(answer);
    return r < 0 ? blame(caller, err) : 0;
}

int caller_ask(struct caller *caller, Pb__Ask ask, struct step_id step, Pb__Answer **out,
               struct error *err) {
    return ask_into(caller, ask, step, NULL, out, err);
}

static Pb__Ask ask_for(Pb__Ask__Kind kind, uint32_t *rank, uint64_t offset, uint64_t size) {
    Pb__Ask ask = PB__ASK__INIT;
    ask.kind = kind;
    ask.ranks = rank;
    ask.n_ranks = 1;
    ask.offset = offset;
    ask.size = size;
    return ask;
}

int caller_describe(struct caller *caller, struct step_id step, uint32_t rank, Pb__Answer **answer,
                    const Pb__Piece **record, struct error *err) {
    int r = caller_ask(caller, ask_for(PB__ASK__KIND__DESCRIBE, &rank, 0, 0), step, answer, err);
    if (r != 0)
        return r;
    const Pb__Inventory *inventory = (*answer)->inventory;
    if (inventory->n_holdings && inventory->holdings[0]->n_pieces) {
        *record = inventory->holdings[0]->pieces[0];
        if (piece_size_of(*record) != UINT64_MAX)
            return 0;
    }
    error_format(err, -ENOENT, 0, "it no longer has the files of rank %u", rank);
    return blame(caller, err);
}

int caller_begin_read(struct caller *caller, struct step_id step, uint32_t rank, uint64_t offset,
                      size_t size, struct error *err) {
    return caller_ask(caller, ask_for(PB__ASK__KIND__READ, &rank, offset, size), step, NULL, err);
}

int caller_receive(struct caller *caller, uint8_t *data, size_t size, struct error *err) {
    return conduit_receive(&caller->conduit, data, size, err) < 0 ? blame(caller, err) : 0;
}

int caller_read(struct caller *caller, struct step_id step, uint32_t rank, uint64_t offset,
                uint8_t *data, size_t size, struct error *err) {
    int r =
        ask_into(caller, ask_for(PB__ASK__KIND__READ, &rank, offset, size), step, data, NULL, err);
    return r < 0 || is_own(caller) ? r : caller_receive(caller, data, size, err);
}
