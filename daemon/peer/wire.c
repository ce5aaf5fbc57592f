#include "daemon/peer/wire.h"

int wire_put(struct wire *wire, const void *message, struct error *err) {
    return frame_pack(message, &wire->out, err);
}

void wire_fill(const struct wire *wire, Dcpd__Parcel *parcel, bool with_bytes) {
    size_t skipped = wire->acknowledged - wire->out_start;
    parcel->received = wire->received;
    parcel->offset = wire->acknowledged;
    parcel->bytes.len = with_bytes ? MIN(wire->out.count - skipped, PARCEL_MAX) : 0;
    parcel->bytes.data = parcel->bytes.len ? wire->out.at + skipped : NULL;
}

int wire_take(struct wire *wire, const Dcpd__Parcel *parcel) {
    /* A sender starts at what it knows to have arrived, so there is never a gap. */
    if (parcel->received > wire->out_start + wire->out.count || parcel->offset > wire->received)
        return -EBADMSG;
    wire->acknowledged = MAX(wire->acknowledged, parcel->received);
    if (!wire_has_unsent(wire)) {
        buffer_free(&wire->out);
        wire->out_start = wire->acknowledged;
    }
    uint64_t known = wire->received - parcel->offset;
    if (known >= parcel->bytes.len)
        return 0;
    struct span news = {parcel->bytes.data + known, parcel->bytes.len - known};
    wire->received += news.size;
    return frame_feed(&wire->in, news) ? 0 : -ENOMEM;
}

void wire_free(struct wire *wire) {
    buffer_free(&wire->out);
    frame_reader_free(&wire->in);
}
