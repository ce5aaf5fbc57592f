/* A vault's work on its root, one chore at a time and under the root's lock. In a job only rank 0's
 * node does it; afterwards any node that flushes. */
#pragma once

#include "daemon/snapshot/vault.h"

struct keeper;

/* What a part waits for. */
struct chore {
    enum {
        CHORE_LOCK,  /* and learn what snapshots from `step` on rest on */
        CHORE_SCAN,  /* likewise, and list the steps */
        CHORE_ADOPT, /* a resume has loaded `step` */
        CHORE_SWEEP,
        CHORE_FLUSH,
    } kind;
    int64_t step;
    bool roll_back, from_memory; /* ADOPT */
    void (*done)(struct chore *chore);
    void *context;
    atomic_bool cancelled;

    /* Its results. */
    struct error error;
    vec_steps steps;
    uint64_t root_id;
    TAILQ_ENTRY(chore) link;
};

struct keeper *keeper_new(struct vault *vault);
void keeper_free(struct keeper *keeper);

/* Borrows the chore until it is done, which is never within this call. */
void keeper_queue(struct keeper *keeper, struct chore *chore);

/* Whether snapshots can be labelled, or if there are none, checkpoints saved. */
bool keeper_ready(const struct keeper *keeper);
struct label keeper_label(const struct keeper *keeper);

/* Leads to vault_flushed(), for the newest complete snapshot up to `step`. */
void keeper_flush(struct keeper *keeper, int64_t step);

void keeper_note_durable(struct vault *vault, struct step_id durable);

/* A save has ended; an `untidy` one has failed or has moved a pin. */
void keeper_saved(struct keeper *keeper, bool untidy);

/* Shows other jobs that this one is `live`. */
void keeper_tick(struct keeper *keeper, bool live, uint64_t now);

bool keeper_idle(const struct keeper *keeper);

/* It is idle. */
void keeper_unlock(struct keeper *keeper);
