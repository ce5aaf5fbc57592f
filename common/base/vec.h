/* Growable arrays. A zeroed one is empty. Growth returns false when memory runs out. */
#pragma once

#include "common/base/util.h"

#define VEC(type)           \
    struct {                \
        type *at;           \
        size_t count, room; \
    }

typedef VEC(uint32_t) vec_u32;
typedef VEC(uint64_t) vec_u64;

/* `at` is the address of the array's pointer. */
bool vec_grow(void *at, size_t *room, size_t count, size_t more, size_t size);

/* Makes room for `more` further elements. */
#define vec_reserve(v, more)                          \
    (((v)->at && (v)->room - (v)->count >= (more)) || \
     (vec_grow(&(v)->at, &(v)->room, (v)->count, more, sizeof *(v)->at) && (v)->at))
#define vec_push(v, ...) (vec_reserve(v, 1) && ((v)->at[(v)->count++] = (__VA_ARGS__), true))
#define vec_append(v, items, n) \
    (vec_reserve(v, n) &&       \
     ((n) == 0 ||               \
      (memcpy((v)->at + (v)->count, items, (n) * sizeof *(v)->at), (v)->count += (n), true)))
#define vec_last(v) (&(v)->at[(v)->count - 1])
#define vec_free(v) (free((v)->at), (v)->at = NULL, (v)->count = (v)->room = 0)

/* Bytes under construction. Running out of memory sets `failed`, which is checked once at the end.
 * The bytes are always followed by a NUL. */
struct buffer {
    uint8_t *at;
    size_t count, room;
    bool failed;
};

/* Adds `size` bytes for the caller to fill. Returns NULL on failure. */
uint8_t *buffer_extend(struct buffer *buffer, size_t size);
void buffer_add(struct buffer *buffer, const void *data, size_t size);
void buffer_print(struct buffer *buffer, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void buffer_truncate(struct buffer *buffer, size_t size);
void buffer_free(struct buffer *buffer);

static inline const char *buffer_text(const struct buffer *buffer) {
    return buffer->at ? (const char *)buffer->at : "";
}

static inline struct span buffer_span(const struct buffer *buffer) {
    return (struct span){buffer->at, buffer->count};
}

/* A list of byte strings, stored end to end. */
struct blobs {
    struct buffer bytes;
    vec_u64 ends;
};

bool blobs_add(struct blobs *blobs, struct span blob);
void blobs_free(struct blobs *blobs);

static inline size_t blobs_count(const struct blobs *blobs) {
    return blobs->ends.count;
}

static inline struct span blobs_get(const struct blobs *blobs, size_t index) {
    uint64_t begin = index ? blobs->ends.at[index - 1] : 0;
    return (struct span){blobs->bytes.at + begin, blobs->ends.at[index] - begin};
}
