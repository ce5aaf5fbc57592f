/* The client's end of a connection to a daemon over TCP. common/bridge/bridge.h explains how it
 * works. */
#pragma once

#include "common/base/error.h"
#include "common/base/util.h"

struct remote;

/* Connects to "HOST:PORT" and starts the thread. `socket` gets the caller's end of a socket that
 * behaves like one to a local daemon; a failed handshake arrives there as the daemon's refusal. */
int remote_open(const char *address, uint64_t timeout_ms, struct remote **out, int *socket,
                struct error *err);

/* Closes the descriptors in a forked child, which does not have the thread. */
void remote_drop_descriptors(struct remote *remote);

/* Waits for the thread and frees the connection. The caller must have closed its socket. */
void remote_close(struct remote *remote);
