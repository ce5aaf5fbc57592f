#include "daemon/rpc/message_stream.h"

int message_stream_put(struct message_stream *stream, const void *message, struct error *err) {
    return frame_pack(message, &stream->out, err);
}

void message_stream_fill(const struct message_stream *stream, Dcpd__Packet *packet,
                         bool with_bytes) {
    size_t skipped = stream->acknowledged - stream->out_start;
    packet->received = stream->received;
    packet->offset = stream->acknowledged;
    packet->bytes.len = with_bytes ? MIN(stream->out.count - skipped, PACKET_MAX) : 0;
    packet->bytes.data = packet->bytes.len ? stream->out.at + skipped : NULL;
}

int message_stream_take(struct message_stream *stream, const Dcpd__Packet *packet) {
    /* A sender starts at what it knows to have arrived, so there is never a gap. */
    if (packet->received > stream->out_start + stream->out.count ||
        packet->offset > stream->received)
        return -EBADMSG;
    stream->acknowledged = MAX(stream->acknowledged, packet->received);
    if (!message_stream_has_unsent(stream)) {
        buffer_free(&stream->out);
        stream->out_start = stream->acknowledged;
    }
    uint64_t known = stream->received - packet->offset;
    if (known >= packet->bytes.len)
        return 0;
    struct span fresh = {packet->bytes.data + known, packet->bytes.len - known};
    stream->received += fresh.size;
    return frame_feed(&stream->in, fresh) ? 0 : -ENOMEM;
}

void message_stream_free(struct message_stream *stream) {
    buffer_free(&stream->out);
    frame_reader_free(&stream->in);
}
