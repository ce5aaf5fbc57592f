/* Digests of what every rank that holds it should hold alike: values, and small host tensors that
 * this rank has whole. */
#pragma once

#include "client/lib/state.h"

/* As Call.digests. False if memory runs out. */
bool digests_collect(const dcp_state *state, vec_u64 *digests);
