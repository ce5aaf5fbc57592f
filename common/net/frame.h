/* Frames and descriptors on a Unix socket, as client.proto describes them. */
#pragma once

#include <sys/types.h>
#include <sys/un.h>

#include "common/base/message.h"
#include "proto/client.pb-c.h"

enum {
    PROTOCOL = 5, /* clients and daemons work together only if this is equal */
    FRAME_MAX = 1 << 30,
    REQUESTS_MAX = 256, /* of one connection, without an outcome */
    HEARTBEAT_MS = 250, /* how often the daemon speaks to a client that waits for it */
};

/* How long a call waits for a daemon that has gone to come back. */
static inline uint64_t rejoin_timeout_ms(uint64_t silence_ms) {
    return silence_ms / 3;
}

/* A message with one body: FROM_DAEMON(7, WINDOW, window, &window). */
#define FROM_DAEMON(id, KIND, field, pointer)                                                  \
    (&(Pb__FromDaemon){PROTOBUF_C_MESSAGE_INIT(&pb__from_daemon__descriptor), .request = (id), \
                       .body_case = PB__FROM_DAEMON__BODY_##KIND, .field = (pointer)})
#define TO_DAEMON(id, KIND, field, pointer)                                                \
    (&(Pb__ToDaemon){PROTOBUF_C_MESSAGE_INIT(&pb__to_daemon__descriptor), .request = (id), \
                     .body_case = PB__TO_DAEMON__BODY_##KIND, .field = (pointer)})

/* An outcome with one result: OUTCOME(LOAD, load, &loaded). */
#define OUTCOME(KIND, field, pointer)                                 \
    ((Pb__Outcome){PROTOBUF_C_MESSAGE_INIT(&pb__outcome__descriptor), \
                   .result_case = PB__OUTCOME__RESULT_##KIND, .field = (pointer)})

/* NULL unless the request has failed. */
static inline const Pb__Failure *outcome_failure(const Pb__Outcome *outcome) {
    return outcome->result_case == PB__OUTCOME__RESULT_FAILURE ? outcome->failure : NULL;
}

/* Both functions return NULL unless the message asks for an export. */
static inline Pb__Export *call_export(const Pb__Call *call) {
    return call->kind_case == PB__CALL__KIND_SAVE ? call->save->export : NULL;
}

static inline Pb__Export *query_export(const Pb__Query *query) {
    return query->kind_case == PB__QUERY__KIND_EXPORT ? query->export : NULL;
}

/* Appends a frame. Fails if the message is over FRAME_MAX. */
int frame_pack(const void *message, struct buffer *out, struct error *err);

/* One sendmsg(), with `descriptor` attached unless it is -1. Returns bytes or a negative errno. */
ssize_t frame_send_some(int socket, struct span bytes, int descriptor);

/* These send all of a frame on a blocking socket. */
int frame_send_packed(int socket, struct span frame, int descriptor);
int frame_send_with(int socket, struct span frame, const int *descriptors, size_t count);
int frame_send(int socket, const void *message, int descriptor, struct error *err);

/* A zeroed reader is ready for use. */
struct frame_reader {
    struct buffer bytes;
    size_t consumed;
    int descriptors[16];
    size_t descriptor_count;
};

/* One recvmsg() that never blocks. Returns 0, -EAGAIN, -ECONNRESET at the end of the stream, or
 * another negative errno. */
int frame_receive(struct frame_reader *reader, int socket);

/* Adds bytes that came some other way. False if memory runs out. */
bool frame_feed(struct frame_reader *reader, struct span bytes);

/* Returns 1 and a message that the caller frees, 0 if no frame is complete, or a negative errno. */
int frame_next(struct frame_reader *reader, const ProtobufCMessageDescriptor *type, void **message);

/* The oldest descriptor received, now the caller's; or -1. */
int frame_take_descriptor(struct frame_reader *reader);

void frame_reader_free(struct frame_reader *reader);
