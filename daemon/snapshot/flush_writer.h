/* Writes this node's snapshot buffers to storage, for the node that leads a flush. */
#pragma once

#include "daemon/snapshot/cache.h"

/* Starts writing at the first request with this tag, and reports the progress. `snapshot` is NULL
 * if the snapshot has been dropped. */
int flush_writer_poll(struct snapshot_cache *cache, const struct snapshot *snapshot,
                      const Pb__WriteBuffers *request, Pb__WriteProgress *progress,
                      struct error *err);

/* Stops, and later frees, the writers that the flush's leader no longer polls. */
void flush_writers_tick(struct snapshot_cache *cache, uint64_t now);
bool flush_writers_busy(const struct snapshot_cache *cache);
