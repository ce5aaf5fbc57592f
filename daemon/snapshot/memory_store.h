/* A snapshot that a resume has been offered, as a store that a load can read. Its objects are in
 * this node's memory, or are fetched from the members that hold them. */
#pragma once

#include "daemon/io/folders.h"
#include "daemon/snapshot/vault.h"

/* Makes a store of each offer that is in memory, in the place of the vault's earlier ones. False if
 * memory runs out. */
bool memory_stores_offer(struct vault *vault, Pb__Offer *const *offers, size_t count);
void memory_stores_withdraw(struct vault *vault);

/* Drops every snapshot but `chosen`, which may be NO_STEP, and one to fall back on while that is on
 * a single node. */
void memory_stores_adopt(struct vault *vault, struct step_id chosen);

/* If the turn is for a snapshot, gives it that snapshot's store in the place of the root's. */
int memory_store_for_turn(const struct job *job, struct turn *turn, struct error *err);

/* The piece on this node that holds an object of the store, or NULL. Callable from any thread. */
struct piece *memory_store_locate(struct store *store, const char *name, uint64_t *offset);
