/* Connects a client to its job again, after its daemon has gone or has disconnected its ranks
 * because another node's daemon has gone. Requests that the daemon had not begun are sent again,
 * and the others fail. */
#pragma once

#include "client/lib/client.h"

/* Keeps a copy of the Hello for later reconnects. */
int reconnect_prepare(dcp_client *client, const Pb__Hello *hello, struct error *err);

/* Runs on the receiver thread once the connection has ended. Returns true when there is a new
 * connection, and false if the client is being closed. */
bool reconnect(dcp_client *client, const struct error *cause);
