/* Snapshots in systemd's fd store, where they outlive a restart or a crash of the daemon.
 * Without a service manager all of this does nothing. */
#pragma once

#include "daemon/service/systemd.h"
#include "daemon/snapshot/cache.h"

/* Rebuilds the snapshot caches from the descriptors that the daemon's last run has left. */
void fd_store_restore(struct caches *caches, vec_passed *passed);

/* Hands over the buffers that are new, and a record of the snapshot as it is now. */
void fd_store_add(struct snapshot_cache *cache, struct snapshot *snapshot);

/* Must be called before the snapshot's staging buffers are used for anything else. */
void fd_store_remove(const struct snapshot *snapshot);

/* Removes the root's descriptor, once its snapshot cache is empty. */
void fd_store_remove_root(const struct snapshot_cache *cache);

/* Empties the snapshot cache, and leaves its snapshots whole for the next run. */
void fd_store_leave(struct snapshot_cache *cache);
