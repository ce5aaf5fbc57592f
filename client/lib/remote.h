/* This end of a connection to a daemon over TCP; common/bridge/bridge.h has the idea. */
#pragma once

#include "common/base/error.h"
#include "common/base/util.h"

struct remote;

/* Connects to "HOST:PORT" and starts the thread. `socket` gets the caller's end of a socket that
 * behaves like one to a local daemon; a failed handshake arrives there as the daemon's refusal. */
int remote_open(const char *address, uint64_t timeout_ms, struct remote **out, int *socket,
                struct error *err);

/* For a forked child, which has no thread. */
void remote_drop_descriptors(struct remote *remote);

/* The caller has closed its end. */
void remote_close(struct remote *remote);
