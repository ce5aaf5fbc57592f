/* Clients over TCP. Each connection gets a thread that authenticates it and opens its folders
 * within the --root folders. To the rest of the daemon, that thread is a client on a Unix socket.
 */
#pragma once

#include "daemon/server/client.h"

struct gateway {
    struct node *node; /* the threads use only its options and its workers */
    struct clients *clients;
    struct tls_context *tls;
    unsigned connections;
};

/* Returns a listening socket for "HOST:PORT". */
int gateway_listen(struct gateway *gateway, const char *address, struct error *err);

/* Takes the socket. */
void gateway_accept(struct gateway *gateway, int socket);

/* Its clients have been closed. Returns true once every thread has ended. */
bool gateway_stop(struct gateway *gateway);
