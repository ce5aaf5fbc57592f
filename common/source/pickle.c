#include "common/source/pickle.h"

#include <endian.h>

#include "common/source/pickle_opcodes.h"

/* The size in bytes of the number that follows each opcode. */
static const uint8_t operand_sizes[256] = {
    [OP_PROTO] = 1,     [OP_BININT1] = 1,        [OP_BINGET] = 1,           [OP_BINPUT] = 1,
    [OP_LONG1] = 1,     [OP_SHORT_BINBYTES] = 1, [OP_SHORT_BINUNICODE] = 1, [OP_BININT2] = 2,
    [OP_BININT] = 4,    [OP_LONG_BINGET] = 4,    [OP_LONG_BINPUT] = 4,      [OP_LONG4] = 4,
    [OP_BINBYTES] = 4,  [OP_BINUNICODE] = 4,     [OP_BINFLOAT] = 8,         [OP_FRAME] = 8,
    [OP_BINBYTES8] = 8, [OP_BINUNICODE8] = 8,    [OP_BYTEARRAY8] = 8,
};

/* The unpickler's stack machine. The functions that run it return false at a fault. */
struct machine {
    struct pickle *pickle;
    struct span rest;
    vec_u32 stack, marks, memo;
    bool out_of_memory;
};

static bool had_memory(struct machine *machine, bool had) {
    machine->out_of_memory |= !had;
    return had;
}

static bool take(struct machine *machine, uint64_t size, struct span *bytes) {
    if (size > machine->rest.size)
        return false;
    *bytes = (struct span){machine->rest.data, size};
    machine->rest = span_from(machine->rest, size);
    return true;
}

static uint32_t top_of(const struct machine *machine) {
    return machine->stack.count ? *vec_last(&machine->stack) : 0;
}

static bool push(struct machine *machine, struct pickle_object object) {
    size_t number = machine->pickle->objects.count;
    return had_memory(machine, number < NO_INDEX && vec_push(&machine->pickle->objects, object) &&
                                   vec_push(&machine->stack, (uint32_t)number));
}

static bool push_bytes(struct machine *machine, enum object_kind kind, uint8_t maker,
                       uint64_t size) {
    struct span bytes;
    return size <= UINT32_MAX && take(machine, size, &bytes) &&
           push(machine,
                (struct pickle_object){kind, maker, .count = (uint32_t)size, .bytes = bytes.data});
}

static bool push_line(struct machine *machine) {
    const uint8_t *end = memchr(machine->rest.data, '\n', machine->rest.size);
    struct span newline;
    return end &&
           push_bytes(machine, OBJECT_TEXT, OP_BINUNICODE, (uint64_t)(end - machine->rest.data)) &&
           take(machine, 1, &newline);
}

static bool push_long(struct machine *machine, uint64_t size) {
    struct span bytes;
    if (size > sizeof(int64_t))
        return push_bytes(machine, OBJECT_OTHER, OP_LONG4, size);
    if (!take(machine, size, &bytes))
        return false;
    int64_t number = size && bytes.data[size - 1] & 0x80 ? -1 : 0;
    memcpy(&number, bytes.data, size);
    return push(machine, (struct pickle_object){OBJECT_INT, .integer = number});
}

/* Moves the top `count` objects of the stack into `object`. */
static bool move_into(struct machine *machine, struct pickle_object *object, size_t count) {
    struct pickle *pickle = machine->pickle;
    if (count > machine->stack.count ||
        !had_memory(machine,
                    pickle->cells.count + count < NO_INDEX && vec_reserve(&pickle->cells, count)))
        return false;
    machine->stack.count -= count;
    for (size_t i = 0; i < count; i++) {
        uint32_t cell = (uint32_t)pickle->cells.count++;
        pickle->cells.at[cell] = (struct cell){machine->stack.at[machine->stack.count + i], 0};
        *(object->last ? &pickle->cells.at[object->last].next : &object->first) = cell;
        object->last = cell;
        object->count++;
    }
    return true;
}

/* Pops the last mark, and returns the number of objects above it, or SIZE_MAX if there is no valid
 * mark. */
static size_t since_mark(struct machine *machine) {
    if (!machine->marks.count || *vec_last(&machine->marks) > machine->stack.count)
        return SIZE_MAX;
    return machine->stack.count - machine->marks.at[--machine->marks.count];
}

static bool wrap(struct machine *machine, enum object_kind kind, uint8_t maker, size_t count) {
    struct pickle_object object = {.kind = kind, .maker = maker};
    return move_into(machine, &object, count) && push(machine, object);
}

static bool extend(struct machine *machine, enum object_kind kind, size_t count) {
    if (count >= machine->stack.count || (kind == OBJECT_DICT && count % 2))
        return false;
    struct pickle_object *object =
        &machine->pickle->objects.at[machine->stack.at[machine->stack.count - count - 1]];
    object->filler = kind == OBJECT_LIST   ? OP_APPENDS
                     : kind == OBJECT_DICT ? OP_SETITEMS
                                           : OP_ADDITEMS;
    bool is_set = object->maker == OP_EMPTY_SET;
    return (object->kind == OBJECT_CALL ||
            (kind == OBJECT_OTHER ? is_set : object->kind == kind)) &&
           move_into(machine, object, count);
}

static bool drop(struct machine *machine, size_t count) {
    if (count > machine->stack.count)
        return false;
    machine->stack.count -= count;
    return true;
}

static bool build(struct machine *machine) {
    uint32_t state = top_of(machine);
    struct pickle_object *object =
        drop(machine, 1) ? &machine->pickle->objects.at[top_of(machine)] : NULL;
    if (!object || object->kind != OBJECT_CALL)
        return false;
    object->state = state;
    return true;
}

/* Picklers number their memo entries in order, so a gap is a fault. */
static bool remember(struct machine *machine, uint64_t number) {
    if (!machine->stack.count || number > machine->memo.count)
        return false;
    if (number == machine->memo.count)
        return had_memory(machine, vec_push(&machine->memo, top_of(machine)));
    machine->memo.at[number] = top_of(machine);
    return true;
}

static bool step(struct machine *machine, uint8_t opcode, uint64_t operand) {
    switch (opcode) {
    case OP_PROTO:
    case OP_FRAME:
        return true;
    case OP_MARK:
        return had_memory(machine, vec_push(&machine->marks, (uint32_t)machine->stack.count));
    case OP_POP:
    case OP_POP_MARK:
        return drop(machine, opcode == OP_POP ? 1 : since_mark(machine));
    case OP_BINPUT:
    case OP_LONG_BINPUT:
    case OP_MEMOIZE:
        return remember(machine, opcode == OP_MEMOIZE ? machine->memo.count : operand);
    case OP_BINGET:
    case OP_LONG_BINGET:
        return operand < machine->memo.count &&
               had_memory(machine, vec_push(&machine->stack, machine->memo.at[operand]));

    case OP_NONE:
        return wrap(machine, OBJECT_NONE, opcode, 0);
    case OP_NEWTRUE:
    case OP_NEWFALSE:
        return push(machine, (struct pickle_object){OBJECT_BOOL, .integer = opcode == OP_NEWTRUE});
    case OP_BININT:
    case OP_BININT1:
    case OP_BININT2:
        return push(machine, (struct pickle_object){OBJECT_INT, .integer = (int32_t)operand});
    case OP_LONG1:
    case OP_LONG4:
        return push_long(machine, operand);
    case OP_BINFLOAT:
        return push(machine,
                    (struct pickle_object){OBJECT_REAL, .integer = (int64_t)be64toh(operand)});
    case OP_SHORT_BINUNICODE:
    case OP_BINUNICODE:
    case OP_BINUNICODE8:
        return push_bytes(machine, OBJECT_TEXT, OP_BINUNICODE, operand);
    case OP_SHORT_BINBYTES:
    case OP_BINBYTES:
    case OP_BINBYTES8:
        return push_bytes(machine, OBJECT_BYTES, OP_BINBYTES, operand);
    case OP_BYTEARRAY8:
        return push_bytes(machine, OBJECT_OTHER, opcode, operand);

    case OP_EMPTY_TUPLE:
    case OP_TUPLE:
        return wrap(machine, OBJECT_TUPLE, OP_TUPLE, opcode == OP_TUPLE ? since_mark(machine) : 0);
    case OP_TUPLE1:
    case OP_TUPLE2:
    case OP_TUPLE3:
        return wrap(machine, OBJECT_TUPLE, OP_TUPLE, opcode - OP_TUPLE1 + 1u);
    case OP_EMPTY_LIST:
        return wrap(machine, OBJECT_LIST, opcode, 0);
    case OP_APPEND:
    case OP_APPENDS:
        return extend(machine, OBJECT_LIST, opcode == OP_APPEND ? 1 : since_mark(machine));
    case OP_EMPTY_DICT:
        return wrap(machine, OBJECT_DICT, opcode, 0);
    case OP_SETITEM:
    case OP_SETITEMS:
        return extend(machine, OBJECT_DICT, opcode == OP_SETITEM ? 2 : since_mark(machine));
    case OP_EMPTY_SET:
    case OP_FROZENSET:
        return wrap(machine, OBJECT_OTHER, opcode,
                    opcode == OP_FROZENSET ? since_mark(machine) : 0);
    case OP_ADDITEMS:
        return extend(machine, OBJECT_OTHER, since_mark(machine));

    case OP_GLOBAL:
        for (int line = 0; line < 2; line++)
            if (!push_line(machine))
                return false;
        return wrap(machine, OBJECT_GLOBAL, opcode, 2);
    case OP_STACK_GLOBAL:
        return wrap(machine, OBJECT_GLOBAL, opcode, 2);
    case OP_REDUCE:
    case OP_NEWOBJ:
    case OP_NEWOBJ_EX:
        return wrap(machine, OBJECT_CALL, opcode, opcode == OP_NEWOBJ_EX ? 3 : 2);
    case OP_BUILD:
        return build(machine);
    case OP_BINPERSID:
        return wrap(machine, OBJECT_PERSISTENT, opcode, 1);
    default:
        return false;
    }
}

static bool run(struct machine *machine) {
    for (struct span code, bytes; take(machine, 1, &code);) {
        if (*code.data == OP_STOP)
            return machine->stack.count == 1;
        uint64_t operand = 0;
        if (!take(machine, operand_sizes[*code.data], &bytes))
            return false;
        memcpy(&operand, bytes.data, bytes.size);
        if (!step(machine, *code.data, operand))
            return false;
    }
    return false;
}

int pickle_parse(struct pickle *pickle, struct span bytes, struct error *err) {
    struct machine machine = {.pickle = pickle, .rest = bytes};
    bool ok = had_memory(&machine, vec_push(&pickle->objects, (struct pickle_object){0}) &&
                                       vec_push(&pickle->cells, (struct cell){0})) &&
              run(&machine);
    pickle->top = top_of(&machine);
    pickle->size = bytes.size - machine.rest.size;
    vec_free(&machine.stack);
    vec_free(&machine.marks);
    vec_free(&machine.memo);
    if (ok || machine.out_of_memory)
        return ok ? 0 : error_memory(err);
    return error_set(err, -EBADMSG,
                     "its pickle is truncated or malformed at byte %zu; use another checkpoint",
                     bytes.size - machine.rest.size);
}

void pickle_free(struct pickle *pickle) {
    vec_free(&pickle->objects);
    vec_free(&pickle->cells);
}
