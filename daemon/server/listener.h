/* The sockets on which clients arrive. */
#pragma once

#include "daemon/server/gateway.h"
#include "daemon/service/systemd.h"

struct listeners {
    struct node *node;
    struct clients *clients;
    struct gateway *gateway;
    struct sockaddr_un address; /* of the first Unix socket */
    TAILQ_HEAD(, listener) all;
};

/* Listens on the sockets that systemd has passed and on those of the settings. If there is no Unix
 * socket among them, it opens the default one too. It replaces the socket of a daemon that has
 * died, but not of one that is running. */
int listeners_open(struct listeners *listeners, vec_passed *passed, struct error *err);

/* Whether a listener has run out of descriptors, and needs a tick to go on. */
bool listeners_paused(const struct listeners *listeners);
void listeners_tick(struct listeners *listeners);
void listeners_close(struct listeners *listeners);
