/* scan_leaves(): reads the address and the layout of every simple leaf, as dcpd/_scan.py defines
 * that. Any other leaf is listed for Python to look at.
 *
 * A layout is recorded in two parts. The `numbers` are the dtypes, devices, shapes and strides, and
 * the identities of meshes and of the classes of placements. The `objects` are what has to be
 * compared with ==, since an equal object may take its place: paths, placements and the like. */
#include "client/python/extension/torch_types.h"
#include "common/base/vec.h"

/* Where a scan has found one leaf's objects, for the next scans to prefetch. */
struct leaf_hints {
    const void *leaf, *local_tensor, *spec, *placements, *first_placement, *tensor_meta;
    const void *shard_order;
    const void *shape; /* points into PyTorch's C++ object of the tensor */
};

struct scan {
    bool compare; /* with an earlier scan's `objects`, instead of recording them */
    struct leaf_hints *hints, *own_hints;          /* of all leaves, and of the current one */
    PyObject *objects, *meshes, *tensors, *others; /* lists */
    uint64_t *addresses;
    vec_u64 numbers;
    PyObject *last_mesh;
    Py_ssize_t compared_count;
    bool differs; /* from the earlier scan, in one of the objects */
};

static bool add_object(struct scan *scan, PyObject *object) {
    if (!scan->compare)
        return PyList_Append(scan->objects, object) == 0;
    PyObject *earlier = PyList_GetItem(scan->objects, scan->compared_count++);
    if (earlier != object && (!earlier || PyObject_RichCompareBool(earlier, object, Py_EQ) != 1)) {
        PyErr_Clear();
        scan->differs = true;
    }
    return true;
}

/* Whether a plain tensor has none of the attributes by which PyTorch makes a shard of it. */
static bool has_no_hooks(PyObject *tensor) {
    PyObject *own = PyObject_GetAttr(tensor, torch.names.dict);
    bool none =
        own && (PyDict_Size(own) == 0 || (!PyDict_GetItem(own, torch.names.global_shape) &&
                                          !PyDict_GetItem(own, torch.names.create_write_items)));
    Py_XDECREF(own);
    return none;
}

/* Returns false, perhaps with an exception, unless the tensor is real numbers in plain memory. */
static bool scan_memory(struct scan *scan, PyObject *tensor, uint64_t *address) {
    struct dl_tensor found;
    if (torch.exchange->describe(tensor, &found) != 0 || found.code == DL_COMPLEX ||
        (found.device_type != DL_CPU && found.device_type != DL_CUDA) ||
        (found.dims && !found.strides))
        return false;
    size_t dims = (size_t)found.dims;
    uint64_t head[] = {
        (uint64_t)found.device_type << 32 | (uint32_t)found.device_id,
        dims << 32 | (uint64_t)found.lanes << 16 | (uint64_t)found.bits << 8 | found.code,
    };
    *address = (uintptr_t)found.data + found.byte_offset;
    scan->own_hints->shape = found.shape;
    if (!vec_append(&scan->numbers, head, COUNT_OF(head)) ||
        !vec_append(&scan->numbers, found.shape, dims) ||
        !vec_append(&scan->numbers, found.strides, dims))
        return false;
    /* This call may release the GIL, after which `found` is no longer valid. */
    PyObject *negated = PyObject_CallFunctionObjArgs(torch.is_neg, tensor, NULL);
    Py_XDECREF(negated);
    return negated == Py_False;
}

static bool add_attribute(struct scan *scan, PyObject *spec, PyObject *name, const void **hint) {
    PyObject *attribute = PyObject_GetAttr(spec, name);
    *hint = attribute;
    bool ok = attribute && add_object(scan, attribute);
    Py_XDECREF(attribute);
    return ok;
}

/* Returns false, perhaps with an exception, if the DTensor's spec does not have the usual form. */
static bool scan_sharding(struct scan *scan, PyObject *dtensor) {
    PyObject *spec = PyObject_GetAttr(dtensor, torch.names.spec);
    PyObject *mesh = spec ? PyObject_GetAttr(spec, torch.names.mesh) : NULL;
    PyObject *placements = mesh ? PyObject_GetAttr(spec, torch.names.placements) : NULL;
    Py_ssize_t count = placements ? PyTuple_Size(placements) : -1;
    struct leaf_hints *hints = scan->own_hints;
    hints->spec = spec;
    hints->placements = placements;
    hints->first_placement = count > 0 ? PyTuple_GetItem(placements, 0) : NULL;
    bool ok = count >= 0 && vec_push(&scan->numbers, (uintptr_t)mesh) &&
              (mesh == scan->last_mesh || PyList_Append(scan->meshes, mesh) == 0) &&
              add_object(scan, placements) &&
              add_attribute(scan, spec, torch.names.tensor_meta, &hints->tensor_meta) &&
              add_attribute(scan, spec, torch.names.shard_order, &hints->shard_order);
    /* Placements of two classes may compare equal, so their classes are recorded too. */
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = vec_push(&scan->numbers, (uintptr_t)Py_TYPE(PyTuple_GetItem(placements, i)));
    scan->last_mesh = ok ? mesh : NULL;
    Py_XDECREF(placements);
    Py_XDECREF(mesh);
    Py_XDECREF(spec);
    return ok;
}

/* Returns a new reference to the plain tensor that has a simple leaf's memory. For any other leaf
 * it returns NULL, perhaps with an exception. */
static PyObject *scan_simple_leaf(struct scan *scan, PyObject *leaf, uint64_t *address) {
    PyObject *local = NULL;
    bool simple = false;
    if (Py_TYPE(leaf) == torch.dtensor) {
        local = PyObject_GetAttr(leaf, torch.names.local_tensor);
        simple = local && Py_TYPE(local) == torch.tensor && scan_sharding(scan, leaf);
    } else if (Py_TYPE(leaf) == torch.tensor || Py_TYPE(leaf) == torch.parameter) {
        local = Py_NewRef(leaf);
        simple = has_no_hooks(leaf);
    }
    scan->own_hints->leaf = leaf;
    scan->own_hints->local_tensor = local;
    if (simple && scan_memory(scan, local, address))
        return local;
    Py_XDECREF(local);
    return NULL;
}

static bool scan_leaf(struct scan *scan, PyObject *entry, Py_ssize_t number) {
    PyObject *path = PyTuple_GetItem(entry, 0), *leaf = path ? PyTuple_GetItem(entry, 1) : NULL;
    if (!leaf || !add_object(scan, path))
        return false;
    PyObject *local =
        torch.exchange ? scan_simple_leaf(scan, leaf, &scan->addresses[number]) : NULL;
    if (!local)
        PyErr_Clear();
    /* This number says whether the leaf is simple, and separates its numbers from the next's. */
    if (!vec_push(&scan->numbers, UINT64_MAX - (local != NULL))) {
        Py_XDECREF(local);
        return PyErr_NoMemory() != NULL;
    }
    if (local)
        return append_new(scan->tensors, local);
    scan->addresses[number] = 0;
    return PyList_Append(scan->tensors, Py_None) == 0 &&
           append_new(scan->others, PyLong_FromSsize_t(number));
}

ALWAYS_INLINE void prefetch_leaf(const struct leaf_hints *hints) {
    prefetch_object(hints->leaf);
    prefetch_object(hints->local_tensor);
    prefetch_object(hints->spec);
    prefetch_object(hints->placements);
    __builtin_prefetch(hints->first_placement);
    __builtin_prefetch(hints->tensor_meta);
    __builtin_prefetch(hints->shard_order);
    /* The shape lies in the middle of the tensor's C++ object. */
    for (intptr_t line = -1; line <= 2; line++)
        __builtin_prefetch((const void *)((intptr_t)hints->shape + line * CACHE_LINE_BYTES));
}

static PyObject *run_scan(struct scan *scan, PyObject *leaves, Py_ssize_t count,
                          PyObject *addresses) {
    scan->addresses = (uint64_t *)PyBytes_AsString(addresses);
    for (Py_ssize_t number = 0; !scan->differs && number < count; number++) {
        if (scan->compare && number + PREFETCH_DISTANCE < count)
            prefetch_leaf(&scan->hints[number + PREFETCH_DISTANCE]);
        scan->own_hints = &scan->hints[number];
        PyObject *entry = PyList_GetItem(leaves, number);
        if (!entry || !scan_leaf(scan, entry, number))
            return NULL;
    }
    if (scan->differs)
        return new_none();
    PyObject *numbers = PyBytes_FromStringAndSize(
        (const char *)scan->numbers.at, (Py_ssize_t)(scan->numbers.count * sizeof(uint64_t)));
    return Py_BuildValue("OOONO", scan->tensors, addresses, scan->others, numbers, scan->meshes);
}

PyObject *scan_leaves(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct scan scan = {0};
    PyObject *leaves, *hints, *addresses = NULL, *result = NULL;
    int compare;
    if (!PyArg_ParseTuple(arguments, "O!O!Yp", &PyList_Type, &leaves, &PyList_Type, &scan.objects,
                          &hints, &compare))
        return NULL;
    scan.compare = compare;
    Py_ssize_t count = PyList_Size(leaves);
    Py_ssize_t hints_size = count * (Py_ssize_t)sizeof *scan.hints;
    if (compare && PyByteArray_Size(hints) != hints_size)
        return new_none();
    if (!compare && PyByteArray_Resize(hints, hints_size) < 0)
        return NULL;
    scan.hints = (struct leaf_hints *)PyByteArray_AsString(hints);
    if (!compare)
        memset(PyByteArray_AsString(hints), 0, (size_t)hints_size);
    untracked(scan.objects);
    torch_types_find_dtensor();
    if ((scan.tensors = untracked(PyList_New(0))) && (scan.others = PyList_New(0)) &&
        (scan.meshes = PyList_New(0)) &&
        (addresses = PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(uint64_t))))
        result = run_scan(&scan, leaves, count, addresses);
    Py_XDECREF(addresses);
    Py_XDECREF(scan.meshes);
    Py_XDECREF(scan.others);
    Py_XDECREF(scan.tensors);
    vec_free(&scan.numbers);
    return result;
}
