/* What a request sends of a state, and what it stores there from the outcome. The request has
 * acquired the state. */
#pragma once

#include "client/lib/state/state.h"
#include "proto/client.pb-c.h"

/* Brings `packed` and `hash` up to date. */
int state_pack(dcp_state *state, struct error *err);

/* Fails unless every shard has an address. For a load, also fails if elements of a shard share
 * memory. */
int state_check_memory(const dcp_state *state, bool for_load, struct error *err);

/* Describes where a shard is. Returns false for a value or an empty shard. */
bool state_shard_memory(const dcp_state *state, size_t shard, struct shard_memory *memory);

/* Appends the encoded values in the order of their shards. Returns false if memory runs out. */
bool state_collect_values(const dcp_state *state, struct blobs *values);

int state_take_loaded(dcp_state *state, const Pb__Outcome *outcome, struct error *err);
int state_take_described(dcp_state *state, const Pb__Outcome *outcome, struct error *err);
