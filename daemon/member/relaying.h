/* A load's dealings with its relay. A zeroed one has none. */
#pragma once

#include "daemon/member/part.h"
#include "daemon/relay/relay.h"

struct relaying {
    struct part *part;
    const struct load_plan *plan;
    const Pb__GpuShards *gpu;
    vec_u64 words;
    Pb__Stretches wanted;

    struct relay *relay;
    struct work inviting;
    struct buffer invitation;
};

/* Fills `wanted` and sets the part's may_relay, if this node could take part in a relay. */
void relaying_offer(struct relaying *relaying, struct part *part, const struct load_plan *plan);

void relaying_obey(struct relaying *relaying, const Pb__Order *order);
void relaying_interrupt(struct relaying *relaying);

/* Nothing is being read any more. */
void relaying_end(struct relaying *relaying);
