/* Changes one field at some depth, and corrects the lengths of the fields that contain it. */
#include "tests/fuzz/fuzz.h"

enum {
    DEPTH = 8,
    GROWTH = 64
};

static unsigned random_state;

static size_t random_below(size_t bound) {
    return (size_t)rand_r(&random_state) % bound;
}

static uint64_t mutate_number(uint64_t number) {
    uint64_t choices[] = {0,          random_below(16),
                          number + 1, number - 1,
                          number * 2, number / 2,
                          UINT64_MAX, ((uint64_t)1 << random_below(64)) - random_below(2)};
    return choices[random_below(COUNT_OF(choices))];
}

/* Changes one number. Returns false unless the bytes can be read as a packed list of numbers. */
static bool mutate_list(struct span bytes, struct buffer *out) {
    size_t count = 0;
    uint64_t number;
    struct span rest = bytes;
    while (varint_next(&rest, &number))
        count++;
    if (rest.size || !count)
        return false;
    for (size_t chosen = random_below(count); varint_next(&bytes, &number); chosen--)
        varint_append(out, chosen ? number : mutate_number(number));
    return true;
}

static void mutate_bytes(struct span bytes, bool may_resize, struct buffer *out) {
    size_t room = bytes.size + (may_resize ? GROWTH : 0);
    uint8_t *data = buffer_extend(out, room);
    INSIST(data);
    memset(data, 0, room);
    if (bytes.size)
        memcpy(data, bytes.data, bytes.size);
    size_t size = room ? LLVMFuzzerMutate(data, bytes.size, room) : 0;
    buffer_truncate(out, may_resize ? size : room);
}

static bool mutate_message(struct span bytes, unsigned depth, struct buffer *out);

static void mutate_field(struct field field, unsigned depth, struct buffer *out) {
    struct buffer bytes = {0};
    if (field.type == WIRE_VARINT)
        field.value = mutate_number(field.value);
    else if (field.type != WIRE_BYTES)
        mutate_bytes(field.bytes, false, &bytes);
    else if (!(depth < DEPTH && random_below(16) &&
               mutate_message(field.bytes, depth + 1, &bytes)) &&
             !(random_below(3) == 0 && mutate_list(field.bytes, &bytes)))
        mutate_bytes(field.bytes, random_below(2), &bytes);
    field.bytes = buffer_span(&bytes);
    field_append(out, &field);
    buffer_free(&bytes);
}

/* Changes one field. Returns false unless the bytes are a message. */
static bool mutate_message(struct span bytes, unsigned depth, struct buffer *out) {
    VEC(struct field) fields = {0};
    struct field field;
    while (field_next(&bytes, &field))
        INSIST(vec_push(&fields, field));
    bool valid = !bytes.size && fields.count;
    size_t chosen = valid ? random_below(fields.count) : 0, way = random_below(20);
    for (size_t i = 0; valid && i < fields.count; i++) {
        field = fields.at[i];
        if (i == chosen && way > 3) {
            mutate_field(field, depth, out);
            continue;
        }
        if (i == chosen && way == 0)
            field.number = 1 + (uint32_t)random_below(depth ? 25 : STEP_TIME);
        if (i == chosen && way == 1)
            field_append(out, &fields.at[random_below(fields.count)]);
        if (i == chosen && way == 2)
            field_append(out, &(struct field){1 + (uint32_t)random_below(depth ? 25 : STEP_TIME),
                                              random_below(2) ? WIRE_VARINT : WIRE_BYTES,
                                              .value = mutate_number(1)});
        if (i != chosen || way != 3)
            field_append(out, &field);
    }
    vec_free(&fields);
    return valid;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
    random_state = seed;
    struct buffer out = {0};
    if (!mutate_message((struct span){data, size}, 0, &out))
        field_append(&out, &(struct field){1, .type = WIRE_BYTES});
    if (out.count && out.count <= room)
        memcpy(data, out.at, size = out.count);
    buffer_free(&out);
    return size;
}
