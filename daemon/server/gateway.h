/* Clients over TCP. Each connection gets a thread that authenticates it, opens its folders within
 * the configured roots, and is to the rest of the daemon a client on a Unix socket. */
#pragma once

#include "daemon/daemon.h"

/* Returns a listening socket for "HOST:PORT". */
int gateway_listen(struct daemon *daemon, const char *address, struct error *err);

/* Takes the socket. */
void gateway_accept(struct daemon *daemon, int socket);

/* Its sessions have been closed. Returns true once every thread has ended. */
bool gateway_stop(struct daemon *daemon);
