/* Digests of what other ranks may hold under the same key: values, and tensors that one shard
 * covers whole. */
#pragma once

#include "client/lib/gpu/shards.h"

/* As Call.digests. `gpu` is NULL for a state without GPU shards. If it has whole ones, this waits
 * for the work that is queued on their streams. */
int digests_collect(const dcp_state *state, const struct gpu_shards *gpu, vec_u64 *digests,
                    struct error *err);
