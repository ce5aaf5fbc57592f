/* A snapshot that a resume has been offered, as a folder that a load can read: its files are this
 * node's pieces, or are fetched from the members that hold them. */
#pragma once

#include "daemon/io/folders.h"
#include "daemon/snapshot/vault.h"

/* Takes the place of the earlier ones. False if memory runs out. */
bool recalls_set(struct vault *vault, Pb__Offer *const *offers, size_t count);
void recalls_clear(struct vault *vault);

/* Drops every snapshot but `chosen`, which may be NO_STEP, and one to fall back on while that is on
 * a single node. */
void recalls_adopt(struct vault *vault, struct step_id chosen);

/* Makes an open turn's folder that of the snapshot which the message names, if it names one. */
int recall_turn(const struct job *job, struct turn *turn, const Pb__Folder *message,
                struct error *err);

/* The piece on this node that holds a file of such a folder, or NULL. Callable from any thread. */
struct piece *recall_locate(const struct folder *folder, const char *name, uint64_t *offset);
