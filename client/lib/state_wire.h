/* What a state gives to a request, and takes from its outcome. The state is borrowed. */
#pragma once

#include "client/lib/state.h"
#include "proto/client.pb-c.h"

/* Brings `packed` and `hash` up to date. */
int state_pack(dcp_state *state, struct error *err);

/* Whether every shard has an address, and for a load none repeats its elements. */
int state_check_memory(const dcp_state *state, bool for_load, struct error *err);

/* False for a value or an empty shard. */
bool state_shard_memory(const dcp_state *state, size_t shard, struct shard_memory *memory);

/* The values, in the order of their shards. */
bool state_collect_values(const dcp_state *state, struct blobs *values);

int state_take_loaded(dcp_state *state, const Pb__Outcome *outcome, struct error *err);
int state_take_described(dcp_state *state, const Pb__Outcome *outcome, struct error *err);
