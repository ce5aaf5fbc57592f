/* A client's connection: the handshake, and sorting its requests. */
#pragma once

#include "daemon/daemon.h"

/* Takes the socket. */
void session_open(struct daemon *daemon, int socket);

/* Sends heartbeats, drops connections that never say hello, and sends the ranks of interrupted
 * jobs away. */
void sessions_tick(struct daemon *daemon);
void sessions_forget(struct daemon *daemon, uint64_t staging);
void sessions_close(struct daemon *daemon);
