/* Putting snapshots into a vault, and taking them out. */
#pragma once

#include "daemon/snapshot/vault.h"

struct snapshot *shelf_find(const struct vault *vault, struct checkpoint_id id);

/* The newest whose round has ended, or NULL. */
struct snapshot *shelf_newest(const struct vault *vault);

/* A pending one without pieces. NULL if memory runs out. */
struct snapshot *shelf_add(struct vault *vault, struct step_id step, uint32_t world_size);

/* Takes the reference. False if the piece is NULL or memory runs out. */
bool shelf_put(struct snapshot *snapshot, struct piece *piece);

/* Its round has ended, or it has got more pieces or another label. */
void shelf_settle(struct vault *vault, struct snapshot *snapshot);

void shelf_drop(struct vault *vault, struct snapshot *snapshot);
void shelf_clear(struct vault *vault);

/* The job's last flush has succeeded, so each one is durable, outdated or incomplete. */
void shelf_mark_spare(struct vault *vault);
void shelf_drop_spare(struct vault *vault);

/* Drops what the coordinator has no more use for. */
void shelf_keep(struct vault *vault, const Pb__Keeping *keeping);

/* Later snapshots now rest on this step. */
void shelf_note_durable(struct vault *vault, struct step_id durable);

/* Fills an inventory, which needs inventory_clear() even on failure. */
bool shelf_list(const struct vault *vault, Pb__Inventory *inventory);
void inventory_clear(Pb__Inventory *inventory);
