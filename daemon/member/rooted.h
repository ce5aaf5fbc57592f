/* What a part has to do with its ranks' root, if its call concerns that. */
#pragma once

#include "daemon/member/part.h"

/* Whether it is a save into memory only. */
bool rooted_in_memory(const struct part *part);

/* Whether it needs the root's vault. A reader does not. */
bool rooted_claims(const struct part *part);

int rooted_accept(struct part *part, const struct call *call, struct error *err);

/* Claims the root. Until that is done it returns false, and the part is advanced again later. */
bool rooted_may_join(struct part *part);

/* Sends the JOINED report, with the root's share added. */
int rooted_join(struct part *part, Pb__Report *report, struct error *err);

/* Runs the part's task, whose kind is set, as maintenance of the root. */
void rooted_queue_task(struct part *part);

/* When what the part is awaiting last made progress. */
uint64_t rooted_progress_ms(const struct part *part);

/* Advances the parts that are waiting for a vault or for other parts. */
void rooted_wake(struct daemon *daemon);

/* Appends the steps that are on their way to storage. `job` may be NULL. */
bool rooted_busy_steps(const struct job *job, vec_u64 *steps);

/* Moves a save's staging buffers into the vault, as a snapshot that is pending. */
bool rooted_shelve(struct part *part);

/* Completes it. */
int rooted_add_manifest(struct job *job, struct checkpoint_id id, struct span manifest,
                        struct error *err);

/* The part has its outcome. */
void rooted_retire(struct part *part);
