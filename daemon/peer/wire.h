/* One end of two ordered streams of messages, carried by parcels that may be lost, repeated or
 * reordered. There is no I/O here. A zeroed wire is ready for use. */
#pragma once

#include "common/net/frame.h"
#include "proto/peer.pb-c.h"

/* Well under the 4 MiB that gRPC accepts. */
#define PARCEL_MAX MIB

struct wire {
    struct buffer out;
    uint64_t out_start, acknowledged; /* in the stream: of `out`, and what the other end has */
    struct frame_reader in;
    uint64_t received;
};

int wire_put(struct wire *wire, const void *message, struct error *err);

static inline bool wire_has_unsent(const struct wire *wire) {
    return wire->acknowledged < wire->out_start + wire->out.count;
}

/* Says how much has been received and, `with_bytes`, adds the oldest that are not acknowledged.
 * The parcel borrows those until the wire changes. */
void wire_fill(const struct wire *wire, Dcpd__Parcel *parcel, bool with_bytes);

/* Returns 0, -EBADMSG or -ENOMEM. */
int wire_take(struct wire *wire, const Dcpd__Parcel *parcel);

void wire_free(struct wire *wire);
