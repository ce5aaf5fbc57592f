/* A node's share of a flush: pieces on their way to storage. */
#pragma once

#include "daemon/snapshot/vault.h"

/* Starts it at the first ask, and says how far it is. `snapshot` is NULL if that has been dropped.
 */
int writing_ask(struct vault *vault, const struct snapshot *snapshot, const Pb__Ask *ask,
                Pb__Answer *answer, struct error *err);

/* Stops, and later forgets, those that nobody asks about any more. */
void writings_tick(struct vault *vault, uint64_t now);
bool writings_busy(const struct vault *vault);
