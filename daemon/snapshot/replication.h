/* Fetching replicas: each member takes the staging buffers of the members before it, in a ring. */
#pragma once

#include "daemon/snapshot/cache.h"

/* From `count` members. Tells the coordinator how it went. */
void replication_fetch(struct snapshot_cache *cache, struct step_id step, uint32_t count);

/* The coordinator hears of them no more. */
void replication_cancel(struct snapshot_cache *cache);
