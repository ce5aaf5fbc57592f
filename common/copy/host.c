#include "common/copy/host.h"

/* With a constant width, the compiler turns the memcpy into one move. */
static inline __attribute__((always_inline)) void copy_narrow(uint8_t *to, int64_t to_pitch,
                                                              const uint8_t *from,
                                                              int64_t from_pitch, size_t width,
                                                              uint64_t count) {
    for (int64_t i = 0; i < (int64_t)count; i++)
        memcpy(to + i * to_pitch, from + i * from_pitch, width);
}

void host_copy_rows(const struct copy_kernel *kernel, const struct rows *rows, uint8_t *staging,
                    bool to_staging) {
    uint8_t *shard = (uint8_t *)(uintptr_t)rows->address;
    uint8_t *to = to_staging ? staging : shard;
    const uint8_t *from = to_staging ? shard : staging;
    int64_t to_pitch = to_staging ? (int64_t)rows->stream_pitch : rows->address_pitch;
    int64_t from_pitch = to_staging ? rows->address_pitch : (int64_t)rows->stream_pitch;
    switch (rows->width) {
    case 1:
        copy_narrow(to, to_pitch, from, from_pitch, 1, rows->count);
        break;
    case 2:
        copy_narrow(to, to_pitch, from, from_pitch, 2, rows->count);
        break;
    case 4:
        copy_narrow(to, to_pitch, from, from_pitch, 4, rows->count);
        break;
    case 8:
        copy_narrow(to, to_pitch, from, from_pitch, 8, rows->count);
        break;
    default:
        for (int64_t i = 0; i < (int64_t)rows->count; i++)
            kernel->copy(to + i * to_pitch, from + i * from_pitch, rows->width);
    }
}
