#include "common/base/vec.h"

#include <stdarg.h>
#include <stdio.h>

bool vec_grow(void *at, size_t *room, size_t count, size_t more, size_t size) {
    size_t wanted;
    if (__builtin_add_overflow(count, more, &wanted))
        return false;
    wanted = MAX(wanted, MAX(*room + *room / 2, 8));
    void *items;
    memcpy(&items, at, sizeof items);
    items = prefer_huge_pages(reallocarray(items, wanted, size), wanted * size);
    if (!items)
        return false;
    memcpy(at, &items, sizeof items);
    *room = wanted;
    return true;
}

uint8_t *buffer_extend(struct buffer *buffer, size_t size) {
    if (buffer->failed || size == SIZE_MAX || !vec_reserve(buffer, size + 1)) {
        buffer->failed = true;
        return NULL;
    }
    buffer->count += size;
    buffer->at[buffer->count] = 0;
    return buffer->at + buffer->count - size;
}

void buffer_add(struct buffer *buffer, const void *data, size_t size) {
    uint8_t *to = buffer_extend(buffer, size);
    if (to && size)
        memcpy(to, data, size);
}

void buffer_print(struct buffer *buffer, const char *format, ...) {
    char small[256];
    va_list args;
    va_start(args, format);
    size_t size = (size_t)vsnprintf(small, sizeof small, format, args);
    va_end(args);
    uint8_t *to = buffer_extend(buffer, size);
    if (!to)
        return;
    if (size < sizeof small) {
        memcpy(to, small, size);
        return;
    }
    va_start(args, format);
    vsnprintf((char *)to, size + 1, format, args);
    va_end(args);
}

void buffer_truncate(struct buffer *buffer, size_t size) {
    if (size < buffer->count) {
        buffer->count = size;
        buffer->at[size] = 0;
    }
}

void buffer_free(struct buffer *buffer) {
    free(buffer->at);
    *buffer = (struct buffer){0};
}

bool blobs_add(struct blobs *blobs, struct span blob) {
    if (!vec_reserve(&blobs->ends, 1))
        return false;
    buffer_add(&blobs->bytes, blob.data, blob.size);
    return !blobs->bytes.failed && vec_push(&blobs->ends, blobs->bytes.count);
}

void blobs_free(struct blobs *blobs) {
    buffer_free(&blobs->bytes);
    vec_free(&blobs->ends);
}
