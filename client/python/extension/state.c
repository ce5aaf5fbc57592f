/* The type State, which owns a dcp_state. None of its methods waits, so all keep the GIL. */
#include "client/python/extension/extension.h"

#include "common/base/vec.h"

struct state_object {
    PyObject base;
    dcp_state *state;
};

static PyTypeObject *state_type;

static dcp_state *state_of(PyObject *self) {
    return ((struct state_object *)self)->state;
}

int convert_state(PyObject *argument, void *out) {
    if (!PyObject_TypeCheck(argument, state_type)) {
        PyErr_SetString(PyExc_TypeError, "expected a State");
        return false;
    }
    *(dcp_state **)out = state_of(argument);
    return true;
}

static PyObject *state_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *self = PyArg_ParseTuple(arguments, "") ? PyType_GenericAlloc(type, 0) : NULL;
    if (self && !succeeded(dcp_state_new(&((struct state_object *)self)->state)))
        Py_CLEAR(self);
    return self;
}

static void state_dealloc(PyObject *self) {
    dcp_state_free(state_of(self));
    free_instance(self);
}

/* A key path for libdcp, with the bytes objects that its names point into. */
struct key_path {
    size_t depth;
    struct dcp_key keys[DCP_MAX_DEPTH];
    PyObject *encoded_names[DCP_MAX_DEPTH];
};

static bool convert_key(PyObject *key, struct dcp_key *out, PyObject **encoded_name) {
    if (PyUnicode_Check(key)) {
        *encoded_name = PyUnicode_AsEncodedString(key, "utf-8", "surrogatepass");
        if (!*encoded_name)
            return false;
        *out = (struct dcp_key){DCP_KEY_NAME, PyBytes_AsString(*encoded_name),
                                PyBytes_Size(*encoded_name)};
        return true;
    }
    int kind = DCP_KEY_NUMBER, overflow = 0;
    if (PyTuple_Check(key) && !PyArg_ParseTuple(key, "iO", &kind, &key))
        return false;
    if (kind == DCP_KEY_NAME)
        return raise_error(EINVAL, "a position cannot be a name") != NULL;
    *out = (struct dcp_key){kind, NULL, PyLong_AsLongLongAndOverflow(key, &overflow)};
    if (overflow)
        raise_error(EINVAL, "the key %R does not fit in 64 bits", key);
    return !PyErr_Occurred();
}

/* The caller calls key_path_free(), even after a failure. */
static bool key_path_init(struct key_path *path, PyObject *keys) {
    path->depth = 0;
    Py_ssize_t depth = PyTuple_Size(keys);
    if (depth > DCP_MAX_DEPTH)
        return raise_error(EINVAL, "the key %R is nested more than %d deep",
                           PyTuple_GetItem(keys, 0), DCP_MAX_DEPTH) != NULL;
    bool ok = depth >= 0;
    for (Py_ssize_t i = 0; ok && i < depth; i++) {
        path->encoded_names[path->depth++] = NULL;
        ok = convert_key(PyTuple_GetItem(keys, i), &path->keys[i], &path->encoded_names[i]);
    }
    return ok;
}

static void key_path_free(struct key_path *path) {
    for (size_t i = 0; i < path->depth; i++)
        Py_XDECREF(path->encoded_names[i]);
}

/* Appends a sequence of exactly `count` integers. */
static bool append_numbers(vec_u64 *numbers, PyObject *sequence, Py_ssize_t count) {
    Py_ssize_t size = PySequence_Size(sequence);
    if (size < 0)
        return false;
    if (size != count)
        return raise_error(EINVAL, "%R does not have %zd dimensions", sequence, count) != NULL;
    if (!vec_reserve(numbers, (size_t)count + 1))
        return PyErr_NoMemory() != NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PySequence_GetItem(sequence, i);
        long long number = item ? PyLong_AsLongLong(item) : -1;
        Py_XDECREF(item);
        if (number == -1 && PyErr_Occurred())
            return false;
        numbers->at[numbers->count++] = (uint64_t)number;
    }
    return true;
}

static PyObject *state_add_tensor(PyObject *self, PyObject *arguments) {
    PyObject *keys, *shape, *leaf = NULL;
    int dtype;
    if (!PyArg_ParseTuple(arguments, "OiO", &keys, &dtype, &shape))
        return NULL;
    struct key_path path;
    vec_u64 sizes = {0};
    if (key_path_init(&path, keys)) {
        Py_ssize_t dims = PySequence_Size(shape);
        if (dims >= 0 && append_numbers(&sizes, shape, dims))
            leaf = int_or_error(dcp_state_add_tensor(state_of(self), path.keys, path.depth, dtype,
                                                     sizes.count, sizes.at));
    }
    vec_free(&sizes);
    key_path_free(&path);
    return leaf;
}

static PyObject *state_add_value(PyObject *self, PyObject *keys) {
    struct key_path path;
    PyObject *leaf = NULL;
    if (key_path_init(&path, keys))
        leaf = int_or_error(dcp_state_add_value(state_of(self), path.keys, path.depth, NULL));
    key_path_free(&path);
    return leaf;
}

static PyObject *state_add_shard(PyObject *self, PyObject *arguments) {
    int leaf;
    PyObject *offset, *extent, *strides, *stream, *result = NULL;
    struct dcp_leaf tensor;
    if (!PyArg_ParseTuple(arguments, "iOOOO", &leaf, &offset, &extent, &strides, &stream) ||
        !succeeded(dcp_state_get_leaf(state_of(self), leaf, &tensor)))
        return NULL;
    struct dcp_shard shard = {.memory = stream == Py_None ? DCP_HOST : DCP_CUDA};
    if (stream != Py_None && !(shard.stream = PyLong_AsVoidPtr(stream)) && PyErr_Occurred())
        return NULL;
    Py_ssize_t dims = (Py_ssize_t)tensor.dims;
    vec_u64 numbers = {0};
    if (append_numbers(&numbers, extent, dims) && append_numbers(&numbers, strides, dims) &&
        (offset == Py_None || append_numbers(&numbers, offset, dims))) {
        shard.extent = numbers.at;
        shard.strides = (const int64_t *)numbers.at + dims;
        shard.offset = offset == Py_None ? NULL : numbers.at + 2 * dims;
        result = none_or_error(dcp_state_add_shard(state_of(self), leaf, &shard));
    }
    vec_free(&numbers);
    return result;
}

static PyObject *state_set_frozen(PyObject *self, PyObject *arguments) {
    int leaf;
    if (!PyArg_ParseTuple(arguments, "i", &leaf))
        return NULL;
    return none_or_error(dcp_state_set_frozen(state_of(self), leaf, true));
}

static PyObject *state_compare_all_bytes(PyObject *self, PyObject *arguments) {
    int leaf;
    if (!PyArg_ParseTuple(arguments, "i", &leaf))
        return NULL;
    return none_or_error(dcp_state_compare_all_bytes(state_of(self), leaf));
}

static PyObject *state_set_data(PyObject *self, PyObject *addresses) {
    char *bytes;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(addresses, &bytes, &size) < 0)
        return NULL;
    /* The contents of a bytes object are aligned for pointers. */
    return none_or_error(
        dcp_state_set_data(state_of(self), (void *const *)bytes, (size_t)size / sizeof(void *)));
}

static PyObject *state_set_value(PyObject *self, PyObject *arguments) {
    int leaf;
    const char *encoded;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "iy#", &leaf, &encoded, &size))
        return NULL;
    struct dcp_value value = {.type = DCP_ENCODED, .data = encoded, .size = (size_t)size};
    return none_or_error(dcp_state_set_value(state_of(self), leaf, &value));
}

static PyObject *state_set_scaling(PyObject *self, PyObject *arguments) {
    unsigned block_size;
    int through_dtype;
    if (!PyArg_ParseTuple(arguments, "Ii", &block_size, &through_dtype))
        return NULL;
    return none_or_error(dcp_state_set_scaling(state_of(self), block_size, through_dtype));
}

/* Stores `item`, which may be the NULL of a failed call. Then the tuple is released and cleared. */
static void fill_tuple(PyObject **tuple, size_t index, PyObject *item) {
    if (!item || PyTuple_SetItem(*tuple, (Py_ssize_t)index, item) < 0)
        Py_CLEAR(*tuple);
}

static PyObject *key_to_python(const struct dcp_key *key, PyObject *position_class) {
    if (key->kind == DCP_KEY_NAME)
        return PyUnicode_DecodeUTF8(key->name, key->number, NULL);
    if (key->kind == DCP_KEY_NUMBER)
        return PyLong_FromLongLong(key->number);
    return PyObject_CallFunction(position_class, "iL", (int)key->kind, (long long)key->number);
}

static PyObject *path_to_python(const struct dcp_leaf *leaf, PyObject *position_class) {
    PyObject *path = PyTuple_New((Py_ssize_t)leaf->depth);
    for (size_t i = 0; path && i < leaf->depth; i++)
        fill_tuple(&path, i, key_to_python(&leaf->path[i], position_class));
    return path;
}

static PyObject *tensor_to_python(const struct dcp_leaf *leaf, PyObject *tensor_class) {
    PyObject *shape = PyTuple_New((Py_ssize_t)leaf->dims);
    for (size_t i = 0; shape && i < leaf->dims; i++)
        fill_tuple(&shape, i, PyLong_FromUnsignedLongLong(leaf->shape[i]));
    return shape ? PyObject_CallFunction(tensor_class, "sN", dcp_dtype_name(leaf->dtype), shape)
                 : NULL;
}

static PyObject *value_to_python(const dcp_state *state, int leaf) {
    struct dcp_value value;
    if (!succeeded(dcp_state_get_encoded(state, leaf, &value)))
        return NULL;
    return PyBytes_FromStringAndSize(value.data, (Py_ssize_t)value.size);
}

static PyObject *leaf_to_python(const dcp_state *state, int number, PyObject *position_class,
                                PyObject *tensor_class) {
    struct dcp_leaf leaf;
    if (!succeeded(dcp_state_get_leaf(state, number, &leaf)))
        return NULL;
    PyObject *path = path_to_python(&leaf, position_class);
    if (!path)
        return NULL;
    return Py_BuildValue("NN", path,
                         leaf.dtype ? tensor_to_python(&leaf, tensor_class)
                                    : value_to_python(state, number));
}

static PyObject *state_read_leaves(PyObject *self, PyObject *arguments) {
    PyObject *position_class, *tensor_class;
    if (!PyArg_ParseTuple(arguments, "OO", &position_class, &tensor_class))
        return NULL;
    const dcp_state *state = state_of(self);
    PyObject *leaves = PyList_New(0);
    for (size_t i = 0; leaves && i < dcp_state_leaf_count(state); i++)
        if (!append_new(leaves, leaf_to_python(state, (int)i, position_class, tensor_class)))
            Py_CLEAR(leaves);
    return leaves;
}

static PyObject *state_saved_world_size(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLong(dcp_state_saved_world_size(state_of(self)));
}

static PyObject *state_shapes_inferred(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyBool_FromLong(dcp_state_shapes_inferred(state_of(self)));
}

static PyObject *state_missing(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    const uint32_t *leaves;
    size_t count = dcp_state_missing(state_of(self), &leaves);
    PyObject *numbers = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; numbers && i < count; i++)
        fill_tuple(&numbers, i, PyLong_FromUnsignedLong(leaves[i]));
    return numbers;
}

bool state_type_init(PyObject *module) {
    static PyMethodDef methods[] = {
        {"add_tensor", state_add_tensor, METH_VARARGS, NULL},
        {"add_value", state_add_value, METH_O, NULL},
        {"add_shard", state_add_shard, METH_VARARGS, NULL},
        {"set_frozen", state_set_frozen, METH_VARARGS, NULL},
        {"compare_all_bytes", state_compare_all_bytes, METH_VARARGS, NULL},
        {"set_packed_addresses", state_set_data, METH_O, NULL},
        {"set_value", state_set_value, METH_VARARGS, NULL},
        {"set_scaling", state_set_scaling, METH_VARARGS, NULL},
        {"read_leaves", state_read_leaves, METH_VARARGS, NULL},
        {"saved_world_size", state_saved_world_size, METH_NOARGS, NULL},
        {"shapes_inferred", state_shapes_inferred, METH_NOARGS, NULL},
        {"missing", state_missing, METH_NOARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, state_new},
        {Py_tp_dealloc, state_dealloc},
        {Py_tp_methods, methods},
        {0},
    };
    static PyType_Spec spec = {"dcpd._extension.State", sizeof(struct state_object), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    return (state_type = add_type(module, &spec)) != NULL;
}
