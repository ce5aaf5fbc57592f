/* The snapshots in a cache: adding them, finding them and dropping them. */
#pragma once

#include "daemon/core/member/cache_policy.h"

struct snapshot *snapshots_find(const struct cache_policy *cache, struct checkpoint_id id);

/* The newest snapshot whose round has ended, or NULL. */
struct snapshot *snapshots_newest(const struct cache_policy *cache);

/* Adds a pending snapshot without buffers. Returns NULL if memory runs out. */
struct snapshot *snapshots_add(struct cache_policy *cache, struct step_id step,
                               uint32_t world_size);

/* The snapshot's round has ended, or it has got more buffers or another lineage. */
void snapshots_update(struct cache_policy *cache, struct snapshot *snapshot);

void snapshots_drop(struct cache_policy *cache, struct snapshot *snapshot);
void snapshots_clear(struct cache_policy *cache);

/* Lets all present snapshots be dropped when memory is short, and drops such snapshots. */
void snapshots_mark_evictable(struct cache_policy *cache);
void snapshots_evict(struct cache_policy *cache);

/* Drops the snapshots that the coordinator has no more use for. */
void snapshots_keep_only(struct cache_policy *cache, const Pb__Keep *keep);

/* This step is on storage, and becomes the base in the lineage of later snapshots. */
void snapshots_note_durable(struct cache_policy *cache, struct step_id durable);

/* Another node has flushed this step. */
void snapshots_note_flushed(struct cache_policy *cache, struct step_id durable);

/* A resume has loaded one of the `offers`, which may be NULL, as `adopted` says. Drops every other
 * snapshot, except one to fall back on while the loaded snapshot has no replica. */
void snapshots_adopt(struct cache_policy *cache, const Pb__Offers *offers,
                     const Pb__RootCall *adopted);

/* Fills an inventory, which needs inventory_clear() even if this fails for lack of memory. */
bool snapshots_list(const struct cache_policy *cache, Pb__Inventory *inventory);
void inventory_clear(Pb__Inventory *inventory);
