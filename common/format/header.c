#include "common/format/header.h"

#include <inttypes.h>

#include "common/tensor/box.h"
#include "common/tensor/dtype.h"

enum {
    PAGE = 4096
};

void header_add_string(struct buffer *out, struct span text, bool nested) {
    const char *quote = nested ? "\\\"" : "\"";
    buffer_add(out, quote, strlen(quote));
    size_t plain = 0;
    for (size_t i = 0; i < text.size; i++) {
        uint8_t c = text.data[i];
        if (c < 0x20 || c == '"' || c == '\\') {
            buffer_add(out, text.data + plain, i - plain);
            buffer_print(out, "%s\\u%04x", nested ? "\\" : "", c);
            plain = i + 1;
        }
    }
    if (plain < text.size)
        buffer_add(out, text.data + plain, text.size - plain);
    buffer_add(out, quote, strlen(quote));
}

void header_add_numbers(struct buffer *out, const uint64_t *numbers, size_t count) {
    buffer_add(out, "[", 1);
    for (size_t i = 0; i < count; i++)
        buffer_print(out, i ? ",%" PRIu64 : "%" PRIu64, numbers[i]);
    buffer_add(out, "]", 1);
}

void header_begin(struct buffer *out) {
    buffer_extend(out, sizeof(uint64_t));
}

void header_add_tensor(struct buffer *out, struct span name, unsigned dtype, unsigned dims,
                       const uint64_t *shape, uint64_t offset) {
    uint64_t range[] = {offset, offset + volume_of(shape, dims) * dtype_get(dtype)->size};
    uint64_t counted[MAX_DIMS];
    for (unsigned d = 0; d < dims; d++)
        counted[d] = shape[d] << (dtype == DTYPE_FLOAT4_PAIR && d + 1 == dims);
    buffer_add(out, ",", 1);
    header_add_string(out, name, false);
    buffer_print(out, ":{\"dtype\":\"%s\",\"shape\":", dtype_get(dtype)->safetensors);
    header_add_numbers(out, counted, dims);
    buffer_print(out, ",\"data_offsets\":");
    header_add_numbers(out, range, COUNT_OF(range));
    buffer_add(out, "}", 1);
}

void header_end(struct buffer *out) {
    buffer_add(out, "}", 1);
    buffer_print(out, "%*s", (int)(round_up(out->count, PAGE) - out->count), "");
    if (!out->failed) {
        uint64_t length = out->count - sizeof length;
        memcpy(out->at, &length, sizeof length);
    }
}
