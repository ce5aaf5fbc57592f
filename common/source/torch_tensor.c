/* The tensors in the pickle of a torch.save() archive. */
#include "common/source/torch_file.h"
#include "common/tensor/dtype.h"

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
    ARGUMENT_MORE = 6, /* in _v3 the dtype; then flags, such as that the tensor is conjugated */
};

/* Returns the tuple of those arguments. Sets *dtype, to 0 if the object is not a plain tensor. */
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

/* Returns the span from the first element to the last, in elements, or UINT64_MAX if some
 * overlap. */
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

/* Fills everything of `tensor` except its offset. For that, it gives the storage's key and the
 * number of elements to skip. */
static bool describe(const struct pickle *pickle, uint32_t object, struct torch_tensor *tensor,
                     struct span *key, uint64_t *skipped) {
    uint32_t arguments = find_arguments(pickle, object, &tensor->dtype);
    unsigned dims;
    *key = torch_storage_key(pickle, pickle_item(pickle, arguments, ARGUMENT_STORAGE));
    return tensor->dtype && key->size &&
           pickle_natural(pickle, pickle_item(pickle, arguments, ARGUMENT_OFFSET), skipped) &&
           pickle_sizes(pickle, pickle_item(pickle, arguments, ARGUMENT_SHAPE), tensor->shape,
                        &tensor->dims) &&
           pickle_sizes(pickle, pickle_item(pickle, arguments, ARGUMENT_STRIDES), tensor->strides,
                        &dims) &&
           dims == tensor->dims && reach_of(tensor) != UINT64_MAX;
}

bool torch_file_is_tensor(const struct torch_file *file, uint32_t object) {
    struct torch_tensor tensor;
    struct span key;
    uint64_t skipped;
    return describe(&file->pickle, object, &tensor, &key, &skipped);
}

uint32_t torch_file_unwrap(const struct torch_file *file, uint32_t object) {
    const struct pickle *pickle = &file->pickle;
    if (!pickle_calls(pickle, object, "_rebuild_from_type_v2") ||
        !span_equal(pickle_name(pickle, pickle_argument(pickle, object, 0)),
                    span_of("_rebuild_wrapper_subclass")))
        return object;
    uint32_t inner = 0, count = 0;
    for (uint32_t cell = pickle_entries(pickle, pickle_argument(pickle, object, 3)); cell;) {
        uint32_t item = pickle_next(pickle, &cell);
        if (span_starts_with(pickle_name(pickle, pickle_item(pickle, item, 0)),
                             span_of("_rebuild_"))) {
            inner = item;
            count++;
        }
    }
    return count == 1 ? inner : object;
}

int torch_file_tensor(const struct torch_file *file, uint32_t object, struct torch_tensor *tensor,
                      struct error *err) {
    struct span key;
    uint64_t skipped;
    if (!describe(&file->pickle, object, tensor, &key, &skipped))
        return error_set(err, -ENOTSUP, "it is no plain tensor; load it with PyTorch");
    struct record record;
    int r = torch_file_storage(file, key, &record, err);
    if (r < 0)
        return r;
    uint64_t size = dtype_get(tensor->dtype)->size, room = record.size / size;
    uint64_t reach = reach_of(tensor);
    if (reach && (skipped > room || reach > room - skipped))
        return error_set(
            err, -EBADMSG,
            "its archive is damaged (a tensor exceeds its bytes); use another checkpoint");
    tensor->offset = file->start + record.offset + (reach ? skipped * size : 0);
    /* PyTorch leaves any stride on a dimension that has no second element. */
    for (unsigned d = 0; d < tensor->dims; d++)
        if (tensor->shape[d] < 2)
            tensor->strides[d] = 1;
    return 0;
}
