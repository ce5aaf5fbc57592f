/* If the test has made a file "received", appends each message that the daemon receives to it. That
 * makes a seed for fuzzing. */
#include <fcntl.h>
#include <unistd.h>

#include "common/net/connection.h"
#include "common/net/frame.h"
#include "proto/job.pb-c.h"
#include "tests/fuzz/fuzz.h"
#include "tests/rig/trap.h"

static int recording = -1;

__attribute__((constructor)) static void open_recording(void) {
    recording = rig_open("received", O_WRONLY | O_APPEND);
}

static void record(enum daemon_step step, const void *message) {
    if (recording < 0)
        return;
    struct buffer packed = {0}, field = {0};
    message_pack(message, &packed);
    field_append(&field, &(struct field){step, WIRE_BYTES, .bytes = buffer_span(&packed)});
    if (write(recording, field.at, field.count) != (ssize_t)field.count)
        abort();
    buffer_free(&packed);
    buffer_free(&field);
}

__typeof__(frame_next) __real_frame_next;
__typeof__(connection_receive_message) __real_connection_receive_message;

int __wrap_frame_next(struct frame_reader *reader, const ProtobufCMessageDescriptor *type,
                      void **message) {
    int r = __real_frame_next(reader, type, message);
    if (r > 0)
        record(type == &pb__report__descriptor  ? STEP_REPORT
               : type == &pb__order__descriptor ? STEP_ORDER
                                                : STEP_MESSAGE,
               *message);
    return r;
}

int __wrap_connection_receive_message(const struct connection *connection,
                                      const ProtobufCMessageDescriptor *type, size_t most,
                                      void *out, struct error *err) {
    int r = __real_connection_receive_message(connection, type, most, out, err);
    if (r == 0 && type == &pb__snapshot_request__descriptor)
        record(STEP_SNAPSHOT_REQUEST, *(void **)out);
    return r;
}
