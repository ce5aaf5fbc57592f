/* The clients' connections: the handshake, and passing each request on. */
#pragma once

#include "daemon/server/query.h"

struct clients {
    struct jobs *jobs;
    struct queries queries;
    TAILQ_HEAD(, client) all;
};

void clients_init(struct clients *clients, struct jobs *jobs);

/* Takes the socket. */
void client_open(struct clients *clients, int socket);

/* Sends heartbeats, drops connections that never say hello, disconnects the ranks of interrupted
 * jobs so that they rejoin, and enforces the queries' deadlines. */
void clients_tick(struct clients *clients);

/* Has each client that has mapped the staging buffer with this id unmap it. */
void clients_forget(struct clients *clients, uint64_t staging_id);
void clients_close(struct clients *clients);
