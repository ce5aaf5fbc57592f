#include "common/net/frame.h"

#include <sys/socket.h>
#include <unistd.h>

#include "common/base/text.h"

enum {
    READ_SIZE = 64 << 10
};

union control {
    struct cmsghdr align;
    char bytes[CMSG_SPACE(4 * sizeof(int))];
};

int frame_pack(const void *message, struct buffer *out, struct error *err) {
    size_t size = protobuf_c_message_get_packed_size(message);
    if (size > FRAME_MAX)
        return error_set(err, -EMSGSIZE,
                         "the names and values of a state take %s, over the limit of %s; keep "
                         "bulk data in tensors",
                         show_size(size).text, show_size(FRAME_MAX).text);
    uint32_t length = (uint32_t)size;
    uint8_t *to = buffer_extend(out, sizeof length + size);
    if (!to)
        return error_memory(err);
    memcpy(to, &length, sizeof length);
    protobuf_c_message_pack(message, to + sizeof length);
    return 0;
}

ssize_t frame_send_some(int socket, struct span bytes, int descriptor) {
    union control control = {0};
    struct iovec vector = {(void *)bytes.data, bytes.size};
    struct msghdr header = {.msg_iov = &vector, .msg_iovlen = 1};
    if (descriptor >= 0) {
        header.msg_control = control.bytes;
        header.msg_controllen = CMSG_SPACE(sizeof descriptor);
        control.align.cmsg_level = SOL_SOCKET;
        control.align.cmsg_type = SCM_RIGHTS;
        control.align.cmsg_len = CMSG_LEN(sizeof descriptor);
        memcpy(control.bytes + CMSG_LEN(0), &descriptor, sizeof descriptor);
    }
    ssize_t sent = TEMP_FAILURE_RETRY(sendmsg(socket, &header, MSG_NOSIGNAL));
    return sent < 0 ? -errno : sent;
}

int frame_send_packed(int socket, struct span frame, int descriptor) {
    for (size_t done = 0; done < frame.size;) {
        struct span rest = {frame.data + done, frame.size - done};
        ssize_t sent = frame_send_some(socket, rest, done ? -1 : descriptor);
        if (sent < 0)
            return sent == -EAGAIN ? -ETIMEDOUT : (int)sent;
        done += (size_t)sent;
    }
    return 0;
}

int frame_send_with(int socket, struct span frame, const int *descriptors, size_t count) {
    int r = 0;
    for (; r == 0 && count > 1; count--, frame = span_from(frame, 1))
        r = frame_send_packed(socket, (struct span){frame.data, 1}, *descriptors++);
    return r < 0 ? r : frame_send_packed(socket, frame, count ? *descriptors : -1);
}

int frame_send(int socket, const void *message, int descriptor, struct error *err) {
    struct buffer frame = {0};
    int r = frame_pack(message, &frame, err);
    if (r == 0 && (r = frame_send_packed(socket, buffer_span(&frame), descriptor)) < 0)
        error_format(err, r, 1, "sending to dcpd");
    buffer_free(&frame);
    return r;
}

static int keep_descriptors(struct frame_reader *reader, struct msghdr *header) {
    int r = header->msg_flags & MSG_CTRUNC ? -EMFILE : 0;
    for (struct cmsghdr *part = CMSG_FIRSTHDR(header); part; part = CMSG_NXTHDR(header, part)) {
        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= part->cmsg_len; at += sizeof(int)) {
            int descriptor;
            memcpy(&descriptor, CMSG_DATA(part) + at, sizeof descriptor);
            if (reader->descriptor_count < COUNT_OF(reader->descriptors)) {
                reader->descriptors[reader->descriptor_count++] = descriptor;
            } else {
                close(descriptor);
                r = -EBADMSG;
            }
        }
    }
    return r;
}

static struct buffer *drop_consumed(struct frame_reader *reader) {
    struct buffer *bytes = &reader->bytes;
    if (reader->consumed) {
        bytes->count -= reader->consumed;
        memmove(bytes->at, bytes->at + reader->consumed, bytes->count);
        reader->consumed = 0;
    }
    return bytes;
}

bool frame_feed(struct frame_reader *reader, struct span bytes) {
    buffer_add(drop_consumed(reader), bytes.data, bytes.size);
    return !reader->bytes.failed;
}

int frame_receive(struct frame_reader *reader, int socket) {
    struct buffer *bytes = drop_consumed(reader);
    /* Memory follows the bytes that arrive, not the length that a frame claims. */
    if (!vec_reserve(bytes, (size_t)READ_SIZE))
        return -ENOMEM;
    union control control;
    struct iovec vector = {bytes->at + bytes->count, bytes->room - bytes->count};
    struct msghdr header = {.msg_iov = &vector,
                            .msg_iovlen = 1,
                            .msg_control = control.bytes,
                            .msg_controllen = sizeof control};
    ssize_t got = TEMP_FAILURE_RETRY(recvmsg(socket, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC));
    if (got <= 0)
        return got ? -errno : -ECONNRESET;
    bytes->count += (size_t)got;
    return keep_descriptors(reader, &header);
}

int frame_next(struct frame_reader *reader, const ProtobufCMessageDescriptor *type,
               void **message) {
    size_t available = reader->bytes.count - reader->consumed;
    uint32_t length;
    if (available < sizeof length)
        return 0;
    const uint8_t *frame = reader->bytes.at + reader->consumed;
    memcpy(&length, frame, sizeof length);
    if (length > FRAME_MAX)
        return -EMSGSIZE;
    if (available - sizeof length < length)
        return 0;
    *message = message_unpack(type, (struct span){frame + sizeof length, length});
    int r = *message ? 1 : -errno;
    reader->consumed += sizeof length + length;
    if (reader->consumed == reader->bytes.count && reader->bytes.room > MIB) {
        buffer_free(&reader->bytes);
        reader->consumed = 0;
    }
    return r;
}

int frame_take_descriptor(struct frame_reader *reader) {
    if (!reader->descriptor_count)
        return -1;
    int descriptor = reader->descriptors[0];
    memmove(reader->descriptors, reader->descriptors + 1,
            --reader->descriptor_count * sizeof descriptor);
    return descriptor;
}

void frame_reader_free(struct frame_reader *reader) {
    while (reader->descriptor_count)
        close(frame_take_descriptor(reader));
    buffer_free(&reader->bytes);
    reader->consumed = 0;
}
