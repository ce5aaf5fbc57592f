/* A load's use of a relay, in which nodes share what they read through NCCL. A zeroed struct is
 * unused. */
#pragma once

#include "daemon/job/round.h"
#include "daemon/relay/relay.h"

struct load_relay {
    struct round *round;
    const struct load_plan *plan;
    const Pb__GpuShards *gpu;
    vec_u64 words;
    Pb__FileRanges wanted;

    struct relay *relay;
    struct work making_id;
    struct buffer nccl_id;
};

/* If this node could take part in a relay, fills `wanted` and sets the streams' may_relay. */
void load_relay_offer(struct load_relay *load_relay, struct round *round,
                      const struct load_plan *plan);

/* The coordinator has put this node into a relay. */
void load_relay_begin(struct load_relay *load_relay, const Pb__RelayRole *role);
void load_relay_receive_id(struct load_relay *load_relay, struct span id);

/* Ends every wait for other nodes. */
void load_relay_interrupt(struct load_relay *load_relay);

/* Frees the relay, once nothing is being read any more. */
void load_relay_end(struct load_relay *load_relay);
