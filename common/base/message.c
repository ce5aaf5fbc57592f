#include "common/base/message.h"

void message_pack(const void *message, struct buffer *out) {
    uint8_t *to = buffer_extend(out, protobuf_c_message_get_packed_size(message));
    if (to)
        protobuf_c_message_pack(message, to);
}

struct budget {
    size_t left;
    bool out_of_memory;
};

static void *allocate_within(void *context, size_t size) {
    struct budget *budget = context;
    size_t cost = size + 16;
    if (cost > budget->left)
        return NULL;
    budget->left -= cost;
    void *memory = malloc(size ? size : 1);
    budget->out_of_memory |= !memory;
    return memory;
}

static void release(void *context, void *pointer) {
    (void)context;
    free(pointer);
}

void *message_unpack(const ProtobufCMessageDescriptor *type, struct span bytes) {
    /* A one-byte varint grows to eight; unknown fields can grow fortyfold. */
    struct budget budget = {12 * bytes.size + MIB, false};
    ProtobufCAllocator allocator = {allocate_within, release, &budget};
    void *message = protobuf_c_message_unpack(type, &allocator, bytes.size, bytes.data);
    if (!message)
        errno = budget.out_of_memory ? ENOMEM : EBADMSG;
    return message;
}

void *message_copy(const void *message) {
    struct buffer packed = {0};
    message_pack(message, &packed);
    void *copy = packed.failed ? NULL
                               : message_unpack(((const ProtobufCMessage *)message)->descriptor,
                                                buffer_span(&packed));
    buffer_free(&packed);
    return copy;
}

void message_free(void *message) {
    if (message)
        protobuf_c_message_free_unpacked(message, NULL);
}

Pb__Blobs blobs_to_message(const struct blobs *blobs) {
    Pb__Blobs message = PB__BLOBS__INIT;
    message.bytes = to_binary(buffer_span(&blobs->bytes));
    message.ends = blobs->ends.at;
    message.n_ends = blobs->ends.count;
    return message;
}

Pb__Failure error_to_message(const struct error *err) {
    Pb__Failure message = PB__FAILURE__INIT;
    message.code = err->code;
    message.message = to_binary(span_of(err->message));
    return message;
}

bool blobs_view(const Pb__Blobs *message, struct blobs *view) {
    *view = (struct blobs){0};
    if (!message)
        return true;
    uint64_t end = 0;
    for (size_t i = 0; i < message->n_ends; i++) {
        if (message->ends[i] < end)
            return false;
        end = message->ends[i];
    }
    if (end != message->bytes.len)
        return false;
    view->bytes.at = end ? message->bytes.data : (uint8_t *)"";
    view->bytes.count = end;
    view->ends.at = message->ends;
    view->ends.count = message->n_ends;
    return true;
}

int blobs_from_message(const Pb__Blobs *message, struct blobs *out) {
    struct blobs view;
    if (!blobs_view(message, &view))
        return -EBADMSG;
    for (size_t i = 0; i < blobs_count(&view); i++)
        if (!blobs_add(out, blobs_get(&view, i)))
            return -ENOMEM;
    return 0;
}

int error_from_message(const Pb__Failure *message, struct error *err) {
    if (!message || !message->message.len)
        return error_set(err, -EIO, "a failure without a cause");
    return error_set(err, message->code < 0 ? message->code : -EIO, "%.*s",
                     (int)MIN(message->message.len, sizeof err->message), message->message.data);
}
