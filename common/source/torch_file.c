#include "common/source/torch_file.h"

#include <stdio.h>

#include "common/state/dtype.h"

/* The sizes of a zip's records, and the places of their fields. */
enum {
    END_SIZE = 22,
    END_DIRECTORY_SIZE = 12,
    END_DIRECTORY = 16,
    LOCATOR_SIZE = 20,
    END64_SIZE = 56,
    END64_DIRECTORY_SIZE = 40,
    END64_DIRECTORY = 48,
    ENTRY_SIZE = 46,
    ENTRY_METHOD = 10,
    ENTRY_PACKED = 20,
    ENTRY_UNPACKED = 24,
    ENTRY_LENGTHS = 28, /* of the name, the extra fields and the comment */
    ENTRY_LOCAL = 42,
    LOCAL_SIZE = 30,
    LOCAL_LENGTHS = 26,
};

struct record {
    uint64_t offset, size; /* within the archive */
};

static uint64_t field(const uint8_t *bytes, size_t size) {
    uint64_t number = 0;
    memcpy(&number, bytes, size);
    return number;
}

static int damaged(struct error *err, const char *how) {
    return error_set(err, -EBADMSG, "its archive is damaged (%s); use another checkpoint", how);
}

static int add_range(const struct torch_file *file, struct record range, struct buffer *out,
                     struct error *err) {
    if (range.offset > file->size || range.size > file->size - range.offset)
        return damaged(err, "a record lies outside it");
    uint8_t *data = buffer_extend(out, range.size);
    int r =
        data ? object_read(file->object, data, range.size, file->start + range.offset) : -ENOMEM;
    return r < 0 ? error_system(err, r, "reading it") : 0;
}

static int read_directory(struct torch_file *file, struct error *err) {
    enum {
        TAIL = END64_SIZE + LOCATOR_SIZE + END_SIZE
    };
    struct buffer tail = {0};
    int r = add_range(file, (struct record){file->size - TAIL, TAIL}, &tail, err);
    if (r == 0 && memcmp(tail.at + TAIL - END_SIZE, "PK\5\6", 4) != 0)
        r = damaged(err, "it is no zip");
    if (r == 0) {
        const uint8_t *end = tail.at + TAIL - END_SIZE;
        struct record range = {field(end + END_DIRECTORY, 4), field(end + END_DIRECTORY_SIZE, 4)};
        if (memcmp(tail.at, "PK\6\6", 4) == 0)
            range = (struct record){field(tail.at + END64_DIRECTORY, 8),
                                    field(tail.at + END64_DIRECTORY_SIZE, 8)};
        r = add_range(file, range, &file->directory, err);
    }
    buffer_free(&tail);
    return r;
}

/* Numbers that do not fit in 32 bits follow each other in the extra field of kind 1. */
static void widen_fields(struct span extra, uint64_t *numbers, size_t count) {
    while (extra.size >= 4 && field(extra.data, 2) != 1)
        extra = span_from(extra, MIN(4 + field(extra.data + 2, 2), extra.size));
    for (size_t i = 0, at = 4; i < count && at + 8 <= extra.size; i++) {
        if (numbers[i] == UINT32_MAX) {
            numbers[i] = field(extra.data + at, 8);
            at += 8;
        }
    }
}

static int follow_entry(const struct torch_file *file, const uint8_t *entry, struct span extra,
                        struct record *record, struct error *err) {
    uint64_t numbers[] = {field(entry + ENTRY_UNPACKED, 4), field(entry + ENTRY_PACKED, 4),
                          field(entry + ENTRY_LOCAL, 4)};
    widen_fields(extra, numbers, COUNT_OF(numbers));
    if (field(entry + ENTRY_METHOD, 2) != 0)
        return damaged(err, "a record is compressed");
    struct buffer local = {0};
    int r = add_range(file, (struct record){numbers[2], LOCAL_SIZE}, &local, err);
    if (r == 0) {
        *record = (struct record){numbers[2] + LOCAL_SIZE + field(local.at + LOCAL_LENGTHS, 2) +
                                      field(local.at + LOCAL_LENGTHS + 2, 2),
                                  numbers[0]};
        if (memcmp(local.at, "PK\3\4", 4) != 0 || record->offset > file->size ||
            record->size > file->size - record->offset)
            r = damaged(err, "a record is not where it is listed");
    }
    buffer_free(&local);
    return r;
}

/* `name` leaves out the archive's own folder. Returns 1 if the record is there. */
static int find_record(const struct torch_file *file, const char *name, struct record *record,
                       struct error *err) {
    for (struct span rest = buffer_span(&file->directory); rest.size;) {
        if (rest.size < ENTRY_SIZE)
            return damaged(err, "malformed directory");
        const uint8_t *lengths = rest.data + ENTRY_LENGTHS;
        size_t name_size = field(lengths, 2), extra_size = field(lengths + 2, 2);
        size_t size = ENTRY_SIZE + name_size + extra_size + field(lengths + 4, 2);
        if (size > rest.size)
            return damaged(err, "malformed directory");
        struct span full = {rest.data + ENTRY_SIZE, name_size};
        const uint8_t *slash = memchr(full.data, '/', full.size);
        if (slash && span_equal(span_from(full, (size_t)(slash + 1 - full.data)), span_of(name))) {
            struct span extra = {full.data + full.size, extra_size};
            int r = follow_entry(file, rest.data, extra, record, err);
            return r < 0 ? r : 1;
        }
        rest = span_from(rest, size);
    }
    return 0;
}

int torch_file_open(struct torch_file *file, struct store *store, const char *name, uint64_t start,
                    uint64_t size, struct error *err) {
    *file = (struct torch_file){.start = start, .size = size};
    int r = store_open(store, name, 0, &file->object);
    if (r < 0)
        return error_system(err, r, "opening it");
    struct object_status status = file->object->status;
    if (start > status.size || size > status.size - start)
        return error_set(err, -EBADMSG,
                         "the file is truncated, or a Git LFS pointer; restore it or use another "
                         "checkpoint");

    struct record record;
    if ((r = read_directory(file, err)) < 0 ||
        (r = find_record(file, "byteorder", &record, err)) < 0)
        return r;
    if (r && record.size != strlen("little"))
        return error_set(err, -ENOTSUP, "it is big-endian; load it with PyTorch, and save again");
    if ((r = find_record(file, "data.pkl", &record, err)) <= 0)
        return r < 0 ? r : damaged(err, "it has no data.pkl");
    r = add_range(file, record, &file->pickled, err);
    return r < 0 ? r : pickle_parse(&file->pickle, buffer_span(&file->pickled), err);
}

void torch_file_close(struct torch_file *file) {
    object_close(file->object);
    buffer_free(&file->directory);
    buffer_free(&file->pickled);
    pickle_free(&file->pickle);
}

int torch_file_read(const struct torch_file *file, struct buffer *out, struct error *err) {
    return add_range(file, (struct record){0, file->size}, out, err);
}

unsigned torch_dtype(const struct pickle *pickle, uint32_t global) {
    static const char *const storages[][2] = {
        {"BoolStorage", "bool"},
        {"ByteStorage", "uint8"},
        {"CharStorage", "int8"},
        {"ShortStorage", "int16"},
        {"IntStorage", "int32"},
        {"LongStorage", "int64"},
        {"HalfStorage", "float16"},
        {"BFloat16Storage", "bfloat16"},
        {"FloatStorage", "float32"},
        {"DoubleStorage", "float64"},
        {"ComplexFloatStorage", "complex64"},
        {"ComplexDoubleStorage", "complex128"},
    };
    struct span name = pickle_name(pickle, global);
    for (size_t i = 0; i < COUNT_OF(storages); i++)
        if (span_equal(name, span_of(storages[i][0])))
            return dtype_by_name(storages[i][1]);
    for (unsigned dtype = 1; dtype_get(dtype); dtype++)
        if (span_equal(name, span_of(dtype_get(dtype)->name)))
            return dtype;
    return 0;
}

/* The arguments of torch._utils._rebuild_tensor_v2 and _v3. */
enum {
    ARGUMENT_STORAGE,
    ARGUMENT_OFFSET,
    ARGUMENT_SHAPE,
    ARGUMENT_STRIDES,
    ARGUMENT_MORE = 6, /* in _v3 the dtype; then marks, such as that the tensor is conjugated */
};

/* Gives the tuple of those arguments, and the dtype, which is 0 for what is no plain tensor. */
static uint32_t find_arguments(const struct pickle *pickle, uint32_t object, unsigned *dtype) {
    if (pickle_calls(pickle, object, "_rebuild_parameter") ||
        pickle_calls(pickle, object, "_rebuild_parameter_with_state"))
        object = pickle_argument(pickle, object, 0);
    uint32_t callee = pickle_item(pickle, object, 0), arguments = pickle_item(pickle, object, 1);
    /* A tensor with attributes, or of a subclass. */
    if (pickle_calls(pickle, object, "_rebuild_from_type_v2")) {
        callee = pickle_argument(pickle, object, 0);
        arguments = pickle_argument(pickle, object, 2);
    }
    bool third = span_equal(pickle_name(pickle, callee), span_of("_rebuild_tensor_v3"));
    uint32_t id = pickle_item(pickle, pickle_item(pickle, arguments, ARGUMENT_STORAGE), 0);
    bool plain =
        pickle_get(pickle, object)->kind == OBJECT_CALL &&
        (third || span_equal(pickle_name(pickle, callee), span_of("_rebuild_tensor_v2"))) &&
        !pickle_get(pickle, pickle_item(pickle, arguments, ARGUMENT_MORE + third))->count;
    *dtype = plain ? torch_dtype(pickle, third ? pickle_item(pickle, arguments, ARGUMENT_MORE)
                                               : pickle_item(pickle, id, 1))
                   : 0;
    return arguments;
}

bool torch_file_is_tensor(const struct torch_file *file, uint32_t object) {
    unsigned dtype;
    find_arguments(&file->pickle, object, &dtype);
    return dtype;
}

/* The elements from the first to the last, or UINT64_MAX if some overlap. */
static uint64_t reach_of(const struct torch_tensor *tensor) {
    uint8_t order[MAX_DIMS];
    order_by_stride(tensor->strides, tensor->dims, order);
    uint64_t reach = 1;
    for (unsigned d = 0; d < tensor->dims; d++)
        if (!tensor->shape[d])
            return 0;
    for (unsigned i = tensor->dims; i--;) {
        uint64_t steps = tensor->shape[order[i]] - 1, stride = tensor->strides[order[i]];
        if ((steps && stride < reach) || __builtin_mul_overflow(steps, stride, &steps) ||
            __builtin_add_overflow(reach, steps, &reach))
            return UINT64_MAX;
    }
    return reach;
}

int torch_file_tensor(const struct torch_file *file, uint32_t object, struct torch_tensor *tensor,
                      struct error *err) {
    const struct pickle *pickle = &file->pickle;
    uint32_t arguments = find_arguments(pickle, object, &tensor->dtype);
    if (!tensor->dtype)
        return error_set(err, -ENOTSUP, "it is no plain tensor; load it with PyTorch");
    uint32_t id = pickle_item(pickle, pickle_item(pickle, arguments, ARGUMENT_STORAGE), 0);
    struct span key = pickle_text(pickle, pickle_item(pickle, id, 2));
    uint64_t skipped;
    unsigned dims;
    if (!key.size ||
        !pickle_natural(pickle, pickle_item(pickle, arguments, ARGUMENT_OFFSET), &skipped) ||
        !pickle_sizes(pickle, pickle_item(pickle, arguments, ARGUMENT_SHAPE), tensor->shape,
                      &tensor->dims) ||
        !pickle_sizes(pickle, pickle_item(pickle, arguments, ARGUMENT_STRIDES), tensor->strides,
                      &dims) ||
        dims != tensor->dims)
        return damaged(err, "malformed tensor");

    char name[64];
    snprintf(name, sizeof name, "data/%.*s", (int)MIN(key.size, sizeof name),
             (const char *)key.data);
    struct record record;
    int r = find_record(file, name, &record, err);
    if (r <= 0)
        return r < 0 ? r : damaged(err, "a tensor's bytes are missing");
    uint64_t size = dtype_get(tensor->dtype)->size, room = record.size / size;
    uint64_t reach = reach_of(tensor);
    if (reach && (skipped > room || reach > room - skipped))
        return damaged(err, "a tensor's elements overlap, or exceed its bytes");
    tensor->offset = file->start + record.offset + (reach ? skipped * size : 0);
    /* PyTorch leaves any stride on a dimension that has no second element. */
    for (unsigned d = 0; d < dims; d++)
        if (tensor->shape[d] < 2)
            tensor->strides[d] = 1;
    return 0;
}
