/* Writing an object of a parsed pickle as a pickle again, with the opcodes that PyTorch's
 * restricted unpickler has wherever the original had them. */
#include <endian.h>

#include "common/base/intern.h"
#include "common/source/pickle.h"
#include "common/source/pickle_opcodes.h"

enum {
    MOST_NESTED = 256
};

struct writer {
    const struct pickle *pickle;
    struct buffer *out;
    vec_u32 *persistent;
    struct intern memo; /* the objects that have been written */
};

static void put(struct writer *writer, uint8_t opcode, uint64_t operand, size_t size) {
    buffer_add(writer->out, &opcode, 1);
    buffer_add(writer->out, &operand, size);
}

static struct span key_of(const uint32_t *number) {
    return (struct span){(const uint8_t *)number, sizeof *number};
}

static void remember(struct writer *writer, uint32_t number) {
    uint32_t place = 0;
    writer->out->failed |= intern_add(&writer->memo, key_of(&number), &place) < 0;
    put(writer, OP_LONG_BINPUT, place, 4);
}

static void put_bytes(struct writer *writer, uint8_t opcode, size_t width,
                      const struct pickle_object *object) {
    put(writer, opcode, object->count, width);
    buffer_add(writer->out, object->bytes, object->count);
}

static bool put_object(struct writer *writer, uint32_t number, unsigned depth);

static bool put_items(struct writer *writer, uint32_t *cell, uint32_t most, unsigned depth) {
    bool ok = true;
    for (; ok && *cell && most; most--)
        ok = put_object(writer, pickle_next(writer->pickle, cell), depth + 1);
    return ok;
}

/* Writes an object that is created first, and may then be filled with items and given a state. */
static bool put_container(struct writer *writer, uint32_t number, unsigned depth) {
    const struct pickle_object *object = pickle_get(writer->pickle, number);
    uint32_t cell = object->first, arguments = 0;
    if (object->kind == OBJECT_CALL)
        arguments = object->maker == OP_NEWOBJ_EX ? 3 : 2;
    else if (object->kind == OBJECT_PERSISTENT)
        arguments = 1;
    else if (object->maker == OP_TUPLE || object->maker == OP_FROZENSET)
        arguments = object->count;
    if (object->maker == OP_TUPLE || object->maker == OP_FROZENSET)
        put(writer, OP_MARK, 0, 0);
    bool ok = put_items(writer, &cell, arguments, depth);
    put(writer, object->maker, 0, 0);
    remember(writer, number);
    if (ok && cell) {
        put(writer, OP_MARK, 0, 0);
        ok = put_items(writer, &cell, UINT32_MAX, depth);
        put(writer, object->filler, 0, 0);
    }
    if (ok && pickle_state(writer->pickle, number)) {
        ok = put_object(writer, object->state, depth + 1);
        put(writer, OP_BUILD, 0, 0);
    }
    if (object->kind == OBJECT_PERSISTENT)
        writer->out->failed |= !vec_push(writer->persistent, number);
    return ok;
}

static bool put_global(struct writer *writer, uint32_t number) {
    put(writer, OP_GLOBAL, 0, 0);
    for (uint32_t i = 0; i < 2; i++) {
        struct span line = pickle_text(writer->pickle, pickle_item(writer->pickle, number, i));
        if (!line.size || memchr(line.data, '\n', line.size))
            return false;
        buffer_add(writer->out, line.data, line.size);
        buffer_print(writer->out, "\n");
    }
    return true;
}

static bool put_object(struct writer *writer, uint32_t number, unsigned depth) {
    const struct pickle_object *object = pickle_get(writer->pickle, number);
    uint32_t place = intern_find(&writer->memo, key_of(&number));
    if (place != NO_INDEX) {
        put(writer, OP_LONG_BINGET, place, 4);
    } else if (object->kind == OBJECT_NONE) {
        put(writer, OP_NONE, 0, 0);
    } else if (object->kind == OBJECT_BOOL) {
        put(writer, object->integer ? OP_NEWTRUE : OP_NEWFALSE, 0, 0);
    } else if (object->kind == OBJECT_INT) {
        put(writer, OP_LONG1, sizeof object->integer, 1);
        buffer_add(writer->out, &object->integer, sizeof object->integer);
    } else if (object->kind == OBJECT_REAL) {
        put(writer, OP_BINFLOAT, htobe64((uint64_t)object->integer), 8);
    } else if (object->maker == OP_LONG4 && object->count <= UINT8_MAX) {
        put_bytes(writer, OP_LONG1, 1, object);
    } else if (object->maker == OP_BINUNICODE || object->maker == OP_BINBYTES ||
               object->maker == OP_LONG4 || object->maker == OP_BYTEARRAY8) {
        put_bytes(writer, object->maker, object->maker == OP_BYTEARRAY8 ? 8 : 4, object);
        remember(writer, number);
    } else if (object->kind == OBJECT_GLOBAL) {
        if (!put_global(writer, number))
            return false;
        remember(writer, number);
    } else {
        return number && depth < MOST_NESTED && put_container(writer, number, depth);
    }
    return true;
}

bool pickle_write(const struct pickle *pickle, uint32_t object, struct buffer *out,
                  vec_u32 *persistent) {
    struct writer writer = {.pickle = pickle, .out = out, .persistent = persistent};
    put(&writer, OP_PROTO, 2, 1);
    bool ok = put_object(&writer, object, 0);
    put(&writer, OP_STOP, 0, 0);
    intern_free(&writer.memo);
    return ok;
}
