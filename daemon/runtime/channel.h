/* Frames on a socket, driven by the loop. Sending never blocks, fails or calls back. */
#pragma once

#include <uv.h>

#include "common/net/frame.h"

struct channel;

struct channel_calls {
    /* Takes the message, and frees it with message_free(). May close the channel. */
    void (*message)(void *context, Pb__ToDaemon *message);
    /* The other end has gone or has broken the protocol. Must close the channel. */
    void (*broken)(void *context, int code);
};

/* Takes the socket, even on failure. */
struct channel *channel_open(uv_loop_t *loop, int socket, const struct channel_calls *calls,
                             void *context);

/* Borrows the message and the descriptor, which may be -1. A message that cannot be queued breaks
 * the channel. */
void channel_send(struct channel *channel, const Pb__FromDaemon *message, int descriptor);

int channel_take_descriptor(struct channel *channel);

/* Whether the other end has closed, even if the loop has not yet seen that. */
bool channel_hung_up(const struct channel *channel);

/* Stops all traffic and callbacks. The channel stays valid, and drops what is sent on it. */
void channel_shut(struct channel *channel);

/* No callback follows. What is still queued is dropped. */
void channel_close(struct channel *channel);
