/* Packing and unpacking with protobuf-c, safe for bytes from outside. */
#pragma once

#include "common/base/error.h"
#include "common/base/vec.h"
#include "proto/layout.pb-c.h"

/* Appends the packed message. */
void message_pack(const void *message, struct buffer *out);

/* Returns NULL if the bytes are malformed, or would unpack to far more memory than a valid message
 * of that size. If memory runs out, errno is ENOMEM as well. The result borrows nothing; release it
 * with message_free(). */
void *message_unpack(const ProtobufCMessageDescriptor *type, struct span bytes);
/* Returns a deep copy for message_free(), or NULL if memory runs out. */
void *message_copy(const void *message);
void message_free(void *message);

/* These convert in both directions without copying any bytes. */
static inline ProtobufCBinaryData to_binary(struct span span) {
    return (ProtobufCBinaryData){span.size, (uint8_t *)span.data};
}

static inline struct span from_binary(ProtobufCBinaryData binary) {
    return (struct span){binary.data, binary.len};
}

Pb__Blobs blobs_to_message(const struct blobs *blobs);
Pb__Failure error_to_message(const struct error *err);

/* Makes `view` a read-only view of the message, which may be NULL. Returns false if the message is
 * malformed. */
bool blobs_view(const Pb__Blobs *message, struct blobs *view);

/* Appends the message's blobs to `out`. Returns 0, -EBADMSG or -ENOMEM. */
int blobs_from_message(const Pb__Blobs *message, struct blobs *out);

/* Returns the code, which is always negative. */
int error_from_message(const Pb__Failure *message, struct error *err);
