/* Digests of the values and of the tensors that one shard covers whole. Other ranks may hold these
 * under the same key, and the coordinator compares the digests to find those that differ. */
#pragma once

#include "client/lib/gpu/shards.h"

/* Fills `digests` in the form of SaveCall.digests. `gpu` is NULL for a state without GPU shards. If
 * a whole tensor is on a GPU, this waits for the work that is queued on its stream. */
int digests_collect(const dcp_state *state, const struct gpu_shards *gpu, vec_u64 *digests,
                    struct error *err);
