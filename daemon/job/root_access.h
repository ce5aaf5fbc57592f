/* What a round does with its ranks' root, if its call concerns the root. */
#pragma once

#include "daemon/job/round.h"

/* Checks that a call's RootCall is well formed, and the same as the other ranks'. */
int root_access_check_call(const struct round *round, const struct call *call, struct error *err);

/* Claims the root's snapshot cache, and on rank 0's node does the work on storage that must come
 * first. Returns whether the round may join; if not, it has failed or will be woken. */
bool root_access_prepare(struct round *round);

/* Sends the Joined report, with its RootJoin added. Fails the round if memory runs out. */
void root_access_join(struct round *round, Pb__Joined joined);

/* Runs a task for the round as maintenance of the root. */
void root_access_queue_task(struct round *round, enum root_task_kind kind);

/* When the work that the round is awaiting last made progress. */
uint64_t root_access_progress_ms(const struct round *round);

/* Moves a save's staging buffers into the snapshot cache, as a pending snapshot. Returns false if
 * memory runs out. */
bool root_access_keep_snapshot(struct round *round);

void root_access_release(struct round *round);
