/* The client protocol over TCP. At each end a thread stands between the TLS connection and a local
 * socket, so that libdcp and the daemon work as they do on one node. Each end has a staging buffer
 * of its own, and sends a stream's bytes ahead of the message that announces them. */
#pragma once

#include "common/copy/mapping.h"
#include "common/net/connection.h"
#include "common/net/frame.h"
#include "proto/client.pb-c.h"

/* A request's stream, and this end's staging buffer for it. */
struct mirror {
    uint64_t request, stream_size, ring_size, chunk_size;
    uint8_t *staging;
    bool sending;
    uint64_t done;  /* sent or received */
    uint64_t limit; /* how far the daemon allows the copy to go */
};

struct bridge;

/* How the two ends differ. The callbacks borrow the messages. */
struct bridge_end {
    const ProtobufCMessageDescriptor *local_type, *remote_type;
    int (*from_local)(struct bridge *bridge, void *message, struct error *err);
    int (*from_remote)(struct bridge *bridge, void *message, struct error *err);
    /* Called after more of the mirror has been sent. May be NULL. */
    int (*sent)(struct bridge *bridge, struct error *err);
};

struct bridge {
    const struct bridge_end *end;
    int local;
    struct connection remote;
    struct frame_reader local_reader, remote_reader;

    /* A rank copies for one request at a time. `request` is 0 between those. */
    struct mirror mirror;
    uint64_t send_up_to;
    struct buffer held; /* the frame that follows those bytes */
    struct buffer out;
    size_t out_sent;
};

/* Runs until either side ends, and returns why. */
int bridge_run(struct bridge *bridge, struct error *err);

/* Sends the message after the mirror's bytes up to `up_to`, which may be 0. At most once for each
 * local message. */
int bridge_forward(struct bridge *bridge, const void *message, uint64_t up_to, struct error *err);

/* Sends a message of the bridge's own at once. */
int bridge_answer(struct bridge *bridge, const void *message, struct error *err);

int bridge_mirror(struct bridge *bridge, uint64_t request, const Pb__Transfer *transfer,
                  uint8_t *staging, bool sending, struct error *err);
/* Forgets the mirror when its request ends, and unmaps a staging buffer when the daemon drops
 * it. */
void bridge_note(struct bridge *bridge, struct mappings *mappings, const Pb__FromDaemon *message);
int bridge_take_data(struct bridge *bridge, uint64_t request, const Pb__Data *data,
                     struct error *err);

/* Closes both sockets. */
void bridge_close(struct bridge *bridge);
