/* Fetching replicas: each member takes the staging buffers of the members before it, in a ring. */
#pragma once

#include "daemon/snapshot/cache.h"

/* Fetches the step's buffers from `count` members, and reports the result to the coordinator. */
void replication_fetch(struct snapshot_cache *cache, struct step_id step, uint32_t count);

/* Cancels the replications that are under way, without a report to the coordinator. */
void replication_cancel(struct snapshot_cache *cache);
