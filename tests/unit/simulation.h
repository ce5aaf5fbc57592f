/* The real coordinator, wires and node plans, between simulated members and a network that loses,
 * repeats and reorders parcels. */
#pragma once

#include "daemon/coordinator/coordinator.h"
#include "daemon/member/node_plan.h"
#include "daemon/peer/wire.h"
#include "tests/unit/support.h"

enum {
    TIMEOUT_MS = 20000
};

struct node {
    uint32_t rank, member; /* one rank a node */
    struct wire own, coordinators;
    bool complete, dead, lost;
    uint64_t broken_from;
    struct node_layout *layout;
    struct node_plan *plan;
};

/* What the members do. */
struct behaviour {
    void (*action)(struct node *node);
    void (*obey)(struct node *node, const Pb__Order *order);
    int (*destination)(void *context, uint64_t sequence, struct destination *out,
                       struct error *err);
    int (*keep)(void *context, struct checkpoint_id id, struct span manifest, struct error *err);
};

struct world {
    const struct behaviour *behaviour;
    struct coordinator_host host;
    struct coordinator *coordinator;
    struct node *nodes;
    uint32_t count;
    uint64_t now;
    unsigned trouble; /* one step in this many goes wrong; 0 for never */
    VEC(struct flight) flights;
    VEC(struct work *) works;
};

extern struct world world;

void world_begin(uint32_t count, unsigned trouble, const struct behaviour *behaviour);

/* Every live node acts once, and time passes. */
void world_sweep(void);

/* Work that the coordinator has out is done first. */
void world_end(void);

bool goes_wrong(void);

/* `message` may be NULL. */
void node_report(struct node *node, Pb__Report__Kind kind, uint64_t sequence, Pb__Report *message);

/* For a save. `root` may be NULL. */
void node_join(struct node *node, uint64_t sequence, Pb__RootJoin *root);
void node_finish(struct node *node, uint64_t sequence);
