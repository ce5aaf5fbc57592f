/* The thread that reads the daemon's messages and applies them to a client's requests. */
#pragma once

#include "client/lib/client.h"

/* Starts client->receiver. When the connection ends, the thread reconnects, unless client->closing
 * is set. */
int receiver_start(dcp_client *client, struct error *err);
