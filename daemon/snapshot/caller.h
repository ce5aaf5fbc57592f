/* Asking one member's vault, which may be this node's own. The calls block, and are for worker
 * threads. */
#pragma once

#include "daemon/snapshot/conduit.h"
#include "daemon/snapshot/vault.h"

/* Borrows what it is given. It dials at its first ask, and again after a failure. */
struct caller {
    struct vault *vault;
    const Pb__Roster *roster;
    uint32_t to;
    struct conduit conduit;
};

struct caller caller_make(struct vault *vault, const Pb__Roster *roster, uint32_t to,
                          uint64_t silence_ms, const atomic_bool *cancelled);

/* `ask` lacks the key and the step. The answer, which the caller frees, has an inventory and no
 * failure. `out` may be NULL. */
int caller_ask(struct caller *caller, Pb__Ask ask, struct step_id step, Pb__Answer **out,
               struct error *err);

/* The record of a piece, which lives as long as the answer. */
int caller_describe(struct caller *caller, struct step_id step, uint32_t rank, Pb__Answer **answer,
                    const Pb__Piece **record, struct error *err);

int caller_read(struct caller *caller, struct step_id step, uint32_t rank, uint64_t offset,
                uint8_t *data, size_t size, struct error *err);

/* For another node only: asks for a stretch that caller_receive() then takes bit by bit. */
int caller_begin_read(struct caller *caller, struct step_id step, uint32_t rank, uint64_t offset,
                      size_t size, struct error *err);
int caller_receive(struct caller *caller, uint8_t *data, size_t size, struct error *err);

void caller_close(struct caller *caller);
