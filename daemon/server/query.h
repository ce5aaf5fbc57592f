/* A single rank's question about what a checkpoint holds. */
#pragma once

#include "daemon/member/job.h"

/* Takes the message, a Describe. The answer waits for the saves to that folder that came before. */
void query_start(struct daemon *daemon, struct trainer *trainer, Pb__ToDaemon *message);

/* The trainer has gone. */
void queries_drop(struct daemon *daemon, const struct trainer *trainer);
void queries_tick(struct daemon *daemon);
