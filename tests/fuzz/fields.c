#include "tests/fuzz/fuzz.h"

bool varint_next(struct span *rest, uint64_t *value) {
    *value = 0;
    for (size_t i = 0; i < MIN(rest->size, 10); i++) {
        *value |= (uint64_t)(rest->data[i] & 0x7f) << 7 * i;
        if (rest->data[i] < 0x80) {
            *rest = span_from(*rest, i + 1);
            return true;
        }
    }
    return false;
}

bool field_next(struct span *rest, struct field *field) {
    struct span after = *rest;
    uint64_t key;
    if (!varint_next(&after, &key) || key < 8 || key >= 256)
        return false;
    *field = (struct field){.number = (uint32_t)(key >> 3), .type = key & 7};
    uint64_t size = field->type == WIRE_FIXED64 ? 8 : field->type == WIRE_FIXED32 ? 4 : 0;
    bool valid = field->type == WIRE_VARINT  ? varint_next(&after, &field->value)
                 : field->type == WIRE_BYTES ? varint_next(&after, &size)
                                             : size > 0;
    if (!valid || size > after.size)
        return false;
    field->bytes = (struct span){after.data, size};
    *rest = span_from(after, size);
    return true;
}

void varint_append(struct buffer *out, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        buffer_add(out, &(uint8_t){(uint8_t)(value | 0x80)}, 1);
    buffer_add(out, &(uint8_t){(uint8_t)value}, 1);
}

void field_append(struct buffer *out, const struct field *field) {
    varint_append(out, field->number << 3 | field->type);
    if (field->type == WIRE_VARINT || field->type == WIRE_BYTES)
        varint_append(out, field->type == WIRE_VARINT ? field->value : field->bytes.size);
    buffer_add(out, field->bytes.data, field->bytes.size);
}
