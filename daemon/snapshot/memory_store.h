/* A snapshot that a resume has been offered, as a store that a load can read. Its objects are in
 * this node's memory, or are fetched from the members that hold them. */
#pragma once

#include "daemon/snapshot/cache.h"
#include "daemon/transfer/folders.h"

/* Makes a store of each offer that is in memory, in the place of the cache's earlier ones. Returns
 * false if memory runs out. */
bool memory_stores_offer(struct snapshot_cache *cache, const Pb__Offers *offers);
void memory_stores_withdraw(struct snapshot_cache *cache);

/* If the access is for a snapshot, gives it that snapshot's store in the place of the root's.
 * `cache` may be NULL. */
int memory_store_substitute(const struct snapshot_cache *cache, struct folder_access *access,
                            struct error *err);

/* The buffer on this node that holds an object of the store, or NULL. Callable from any thread. */
struct snapshot_buffer *memory_store_locate(struct store *store, const char *name,
                                            uint64_t *offset);
