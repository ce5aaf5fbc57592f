/* The ranks' calls: putting each into its round, and answering it. */
#pragma once

#include "daemon/job/round.h"

/* A call as it has come from a trainer. */
struct incoming_call {
    Pb__ToDaemon *message;
    int folder;                   /* the descriptor, or -1 */
    int gpu_socket;               /* or -1 */
    struct export *export;        /* or NULL */
    struct shared_layout *layout; /* borrowed; NULL for a resume or a refusal */
    const struct error *refusal;  /* borrowed; if it is not NULL, the call fails its round */
};

/* Takes everything in the call that is not borrowed. */
void calls_receive(struct trainer *trainer, struct incoming_call incoming);

/* The trainer gives up a request. */
void calls_cancel(const struct trainer *trainer, uint64_t request, const struct error *cause);

/* The trainer has found that no tensor of a lazy save changed during the copy. */
void calls_confirm(const struct trainer *trainer, uint64_t request);

/* The trainer has gone, which fails the rounds that still need it. */
void calls_drop_trainer(const struct trainer *trainer, const struct error *cause);

/* Sends the message to the call's rank, unless that has gone. */
void call_send(const struct call *call, const Pb__FromDaemon *message);

/* Gives the round's outcome to each rank whose memory the daemon no longer touches. */
void calls_answer(struct round *round);

void calls_free(struct round *round);
