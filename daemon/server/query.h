/* A single rank's question about what a checkpoint holds, or its request for an export. */
#pragma once

#include "daemon/job/job.h"

TAILQ_HEAD(queries, query);

/* Takes the message, a Query. The answer waits for the saves to that folder that came before. */
void query_start(struct queries *queries, struct trainer *trainer, Pb__ToDaemon *message);

/* Makes an export from the options, with the next descriptors that the trainer has sent. */
int query_take_export(struct trainer *trainer, const Pb__Export *options, struct export **out,
                      struct error *err);

void queries_cancel(struct queries *queries, const struct trainer *trainer, uint64_t request);

/* The trainer has gone. */
void queries_drop(struct queries *queries, const struct trainer *trainer);
void queries_tick(struct queries *queries);
