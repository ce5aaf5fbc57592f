/* A node's share of a flush: buffers on their way to storage. */
#pragma once

#include "daemon/snapshot/cache.h"

/* Starts it at the first ask, and says how far it is. `snapshot` is NULL if that has been dropped.
 */
int flush_writer_poll(struct snapshot_cache *cache, const struct snapshot *snapshot,
                      const Pb__WriteBuffers *request, Pb__WriteProgress *progress,
                      struct error *err);

/* Stops, and later forgets, those that nobody asks about any more. */
void flush_writers_tick(struct snapshot_cache *cache, uint64_t now);
bool flush_writers_busy(const struct snapshot_cache *cache);
