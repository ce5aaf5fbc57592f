#include "common/bridge/bridge.h"

#include <poll.h>
#include <unistd.h>

#define DATA_MAX (256 * KIB)

int bridge_forward(struct bridge *bridge, const void *message, uint64_t up_to, struct error *err) {
    bridge->send_up_to = bridge->mirror.sending ? MIN(up_to, bridge->mirror.stream_size) : 0;
    return frame_pack(message, &bridge->held, err);
}

int bridge_answer(struct bridge *bridge, const void *message, struct error *err) {
    return frame_pack(message, &bridge->out, err);
}

int bridge_mirror(struct bridge *bridge, uint64_t request, const Pb__Transfer *transfer,
                  uint8_t *staging, bool sending, struct error *err) {
    if (!transfer->ring_size || !transfer->chunk_size ||
        transfer->ring_size > transfer->staging_size)
        return error_set(err, -EBADMSG,
                         "dcpd asked for a copy that does not fit its staging buffer");
    bridge->mirror = (struct mirror){
        request, transfer->stream_size, transfer->ring_size, transfer->chunk_size, staging, sending,
        0,       transfer->limit};
    bridge->send_up_to = 0;
    return 0;
}

void bridge_note(struct bridge *bridge, struct mappings *mappings, const Pb__FromDaemon *message) {
    bool over = message->body_case == PB__FROM_DAEMON__BODY_OUTCOME &&
                message->request == bridge->mirror.request;
    if (message->body_case == PB__FROM_DAEMON__BODY_DROP_BUFFER) {
        const struct mapping *mapping = mappings_find(mappings, message->drop_buffer->staging_id);
        over = mapping && mapping->data == bridge->mirror.staging;
        mappings_drop(mappings, message->drop_buffer->staging_id);
    }
    if (over) {
        bridge->mirror = (struct mirror){0};
        bridge->send_up_to = 0;
    }
}

int bridge_take_data(struct bridge *bridge, uint64_t request, const Pb__Data *data,
                     struct error *err) {
    struct mirror *mirror = &bridge->mirror;
    /* Bytes that were on their way when their request failed are dropped. */
    if (!mirror->request || mirror->request != request)
        return 0;
    if (mirror->sending || data->offset != mirror->done ||
        data->bytes.len > mirror->stream_size - mirror->done)
        return error_set(err, -EBADMSG, "bytes arrived out of order");
    for (struct span rest = from_binary(data->bytes); rest.size;) {
        uint64_t at = mirror->done % mirror->ring_size,
                 size = MIN(rest.size, mirror->ring_size - at);
        memcpy(mirror->staging + at, rest.data, size);
        mirror->done += size;
        rest = (struct span){rest.data + size, rest.size - size};
    }
    return 0;
}

static int queue_data(struct bridge *bridge, struct error *err) {
    struct mirror *mirror = &bridge->mirror;
    uint64_t at = mirror->done % mirror->ring_size;
    Pb__Data data = PB__DATA__INIT;
    data.offset = mirror->done;
    data.bytes.data = mirror->staging + at;
    data.bytes.len = MIN(MIN(bridge->send_up_to - mirror->done, mirror->ring_size - at), DATA_MAX);
    mirror->done += data.bytes.len;
    int r = bridge->end->local_type == &pb__to_daemon__descriptor
                ? frame_pack(TO_DAEMON(mirror->request, DATA, data, &data), &bridge->out, err)
                : frame_pack(FROM_DAEMON(mirror->request, DATA, data, &data), &bridge->out, err);
    return r < 0 || !bridge->end->sent ? r : bridge->end->sent(bridge, err);
}

/* The functions below return 1 if they have made progress, 0 if they have to wait, or an error. */

static int pass_next(struct bridge *bridge, struct frame_reader *reader, bool local,
                     struct error *err) {
    const struct bridge_end *end = bridge->end;
    void *message;
    int r = frame_next(reader, local ? end->local_type : end->remote_type, &message);
    if (r <= 0)
        return r ? error_set(err, r, "a malformed message arrived") : 0;
    r = (local ? end->from_local : end->from_remote)(bridge, message, err);
    message_free(message);
    return r < 0 ? r : 1;
}

static int step_outward(struct bridge *bridge, struct error *err) {
    struct buffer *out = &bridge->out;
    if (bridge->out_sent < out->count) {
        struct span rest = {out->at + bridge->out_sent, out->count - bridge->out_sent};
        ssize_t sent = connection_write_some(&bridge->remote, rest, err);
        if (sent < 0)
            return sent == -EAGAIN ? 0 : (int)sent;
        bridge->out_sent += (size_t)sent;
        return 1;
    }
    buffer_truncate(out, bridge->out_sent = 0);
    if (bridge->mirror.done < bridge->send_up_to)
        return queue_data(bridge, err) < 0 ? error_code(err) : 1;
    if (bridge->held.count) {
        buffer_free(out);
        *out = bridge->held;
        bridge->held = (struct buffer){0};
        return 1;
    }
    int r = pass_next(bridge, &bridge->local_reader, true, err);
    if (r != 0 || (r = frame_receive(&bridge->local_reader, bridge->local)) == -EAGAIN)
        return r == -EAGAIN ? 0 : r;
    return r < 0 ? error_set(err, -ECONNRESET, "the connection was closed") : 1;
}

static int step_inward(struct bridge *bridge, struct error *err) {
    int r = pass_next(bridge, &bridge->remote_reader, false, err);
    if (r != 0)
        return r;
    uint8_t bytes[16 * KIB];
    ssize_t got = connection_read_some(&bridge->remote, bytes, sizeof bytes, err);
    if (got < 0)
        return got == -EAGAIN ? 0 : (int)got;
    return frame_feed(&bridge->remote_reader, (struct span){bytes, (size_t)got})
               ? 1
               : error_memory(err);
}

int bridge_run(struct bridge *bridge, struct error *err) {
    for (;;) {
        int inward = step_inward(bridge, err);
        int outward = inward < 0 ? inward : step_outward(bridge, err);
        if (outward < 0)
            return outward;
        bool writing = bridge->out_sent < bridge->out.count;
        struct pollfd waits[] = {
            {bridge->remote.socket, (short)(POLLIN | (writing ? POLLOUT : 0)), 0},
            {bridge->local, writing ? 0 : POLLIN, 0}};
        if (!inward && !outward && poll(waits, COUNT_OF(waits), -1) > 0 && writing &&
            (waits[1].revents & POLLHUP))
            return error_set(err, -ECONNRESET, "the connection was closed");
    }
}

void bridge_close(struct bridge *bridge) {
    connection_close(&bridge->remote);
    if (bridge->local >= 0)
        close(bridge->local);

    frame_reader_free(&bridge->local_reader);
    frame_reader_free(&bridge->remote_reader);
    buffer_free(&bridge->held);
    buffer_free(&bridge->out);
}
