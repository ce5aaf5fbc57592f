/* The daemon's modules, put together. Only main.c and tests see this struct. */
#pragma once

#include "daemon/rpc/peers.h"
#include "daemon/server/listener.h"
#include "daemon/server/metrics_endpoint.h"

struct daemon {
    struct node node;
    struct staging_pool staging_pool;
    struct folders folders;
    struct gpu_process gpu;
    struct peers peers;
    struct caches caches;
    struct jobs jobs;
    struct clients clients;
    struct gateway gateway;
    struct listeners listeners;
    struct metrics_endpoint *metrics_endpoint;
};

/* The node's options are set, and the rest is zeroed. This opens no socket. */
int daemon_init(struct daemon *daemon, struct error *err);

/* Enforces deadlines. It is due every HEARTBEAT_MS, unless the daemon is at rest. */
void daemon_tick(struct daemon *daemon);
bool daemon_at_rest(const struct daemon *daemon);

/* Whether anything would be lost if the daemon ended now. */
bool daemon_in_flight(const struct daemon *daemon);

/* From here the daemon finishes what is in flight, and takes nothing new. */
void daemon_stop(struct daemon *daemon);

/* The daemon is stopping, and nothing is in flight. Returns true once it has closed all that it has
 * on the loop; until then, call again after the loop has run. Then the node can be freed. */
bool daemon_wind_down(struct daemon *daemon);
