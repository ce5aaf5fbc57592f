/* One end of two ordered streams of messages, carried by packets that may be lost, repeated or
 * reordered. There is no I/O here. A zeroed wire is ready for use. */
#pragma once

#include "common/net/frame.h"
#include "proto/peer.pb-c.h"

/* Well under the 4 MiB that gRPC accepts. */
#define PACKET_MAX MIB

struct message_stream {
    struct buffer out;
    uint64_t out_start, acknowledged; /* in the stream: of `out`, and what the other end has */
    struct frame_reader in;
    uint64_t received;
};

int message_stream_put(struct message_stream *stream, const void *message, struct error *err);

static inline bool message_stream_has_unsent(const struct message_stream *stream) {
    return stream->acknowledged < stream->out_start + stream->out.count;
}

/* Says how much has been received and, `with_bytes`, adds the oldest that are not acknowledged.
 * The packet borrows those until the wire changes. */
void message_stream_fill(const struct message_stream *stream, Dcpd__Packet *packet,
                         bool with_bytes);

/* Returns 0, -EBADMSG or -ENOMEM. */
int message_stream_take(struct message_stream *stream, const Dcpd__Packet *packet);

void message_stream_free(struct message_stream *stream);
