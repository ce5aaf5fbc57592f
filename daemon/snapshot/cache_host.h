/* Carries out the actions of a cache's policy, and answers the clients that wait for its
 * flushes. */
#pragma once

#include "daemon/snapshot/cache.h"

extern const struct cache_host snapshot_cache_host;

/* Replies with the cache's newest durable step. */
void cache_answer(struct snapshot_cache *cache, struct waiter *waiter, const struct error *err);
