/* Getting a client back to its job after the daemon has gone, or has sent its ranks away because
 * another node's has. A request that the daemon had not begun is sent again; the others fail. */
#pragma once

#include "client/lib/client.h"

/* Keeps what is needed to say hello again. */
int rejoin_prepare(dcp_client *client, const Pb__Hello *hello, struct error *err);

/* On the listener's thread, once the connection has ended. Returns true when there is a new one,
 * and false if the client is being freed. */
bool rejoin(dcp_client *client, const struct error *cause);

/* The client's mutex is held for the rest. */

/* Takes the frame, and duplicates the descriptors. Without those, it just cannot be repeated. */
void repeat_keep(struct repeat *repeat, struct buffer *frame, const int *descriptors, size_t count);

/* The request has begun or is over. */
void repeat_drop(struct repeat *repeat);
