/* A snapshot cache's server for the other nodes of its job, with a thread for each connection. */
#pragma once

#include "daemon/snapshot/cache.h"

/* How long connecting and the handshake may take. It is short because a flush contacts every node,
 * even one that is gone. */
enum {
    SNAPSHOT_CONNECT_MS = 5000
};

/* With a port of 0, takes a free one of --replica-ports. Does nothing if the server is already open
 * on that host. */
int snapshot_server_open(struct snapshot_cache *cache, const char *host, uint16_t port,
                         struct error *err);

/* These return 0 and "" if the server is not open. */
uint16_t snapshot_server_port(const struct snapshot_cache *cache);
const char *snapshot_server_host(const struct snapshot_cache *cache);

/* Replaces the cache's server list. From then on, the server admits only connections with this
 * list's key. */
void snapshot_server_set_list(struct snapshot_cache *cache, const Pb__ServerList *servers);

void snapshot_server_tick(struct snapshot_cache *cache);
void snapshot_server_close(struct snapshot_cache *cache);
