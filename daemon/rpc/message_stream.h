/* One end of two ordered streams of messages, carried by packets that may be lost, repeated or
 * reordered. There is no I/O here. A zeroed struct is ready for use. */
#pragma once

#include "common/net/frame.h"
#include "proto/peer.pb-c.h"

/* Well under the 4 MiB that gRPC accepts. */
#define PACKET_MAX MIB

struct message_stream {
    struct buffer out;
    uint64_t out_start, acknowledged; /* where `out` starts, and what the peer has */
    struct frame_reader in;
    uint64_t received;
};

int message_stream_put(struct message_stream *stream, const void *message, struct error *err);

static inline bool message_stream_has_unsent(const struct message_stream *stream) {
    return stream->acknowledged < stream->out_start + stream->out.count;
}

/* Tells the packet how much has been received. With `with_bytes`, it also adds the oldest bytes
 * that are not acknowledged, which the packet borrows until the stream changes. */
void message_stream_fill(const struct message_stream *stream, Dcpd__Packet *packet,
                         bool with_bytes);

/* Returns 0, -EBADMSG or -ENOMEM. */
int message_stream_take(struct message_stream *stream, const Dcpd__Packet *packet);

void message_stream_free(struct message_stream *stream);
