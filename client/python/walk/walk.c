/* The two loops of a save or load that run once for each tensor. Python calls them through
 * ctypes.PyDLL, with the GIL held; _walk.py says what they do. They only read, and leave whatever
 * is unusual to Python. A failure is -1 or NULL, with an exception. */
#include "client/python/walk/foreign.h"
#include "common/base/vec.h"

#define EXPORTED __attribute__((visibility("default")))

enum {
    MAX_DEPTH = 128 /* as in dcp.h */
};

/* As _walk.py's _Known. */
struct known {
    object *dict, *str, *tensor, *parameter, *dtensor, *exchange, *is_neg, *no;
    object *own_attributes, *local_tensor, *spec, *tensor_meta, *placements, *mesh, *shard_order;
    object *global_shape, *write_items;
};

/* Lent, for as long as the object lives. */
static object *type_of(object *any) {
    object *type = PyObject_Type(any);
    Py_DecRef(type);
    return type;
}

/* Takes the item, which is NULL after a failure. */
static int append_new(object *list, object *item) {
    int r = item ? PyList_Append(list, item) : -1;
    Py_DecRef(item);
    return r;
}

/* For a new container that is no part of a cycle. Each collection would go through it otherwise,
 * and the first would take as long as the walk. */
static object *untracked(object *container) {
    if (container)
        PyObject_GC_UnTrack(container);
    return container;
}

static object *path_below(object *path, ssize_t depth, object *key) {
    object *longer = PyTuple_New(depth + 1);
    for (ssize_t i = 0; longer && i <= depth; i++) {
        object *step = i < depth ? PyTuple_GetItem(path, i) : key;
        Py_IncRef(step);
        PyTuple_SetItem(longer, i, step);
    }
    return untracked(longer);
}

static bool is_tensor(const struct known *known, object *item) {
    object *type = type_of(item);
    return type == known->dtensor || type == known->tensor || PyType_IsSubtype(type, known->tensor);
}

/* A subclass may stand for several tensors, so Python has to look at it. */
static bool is_leaf(const struct known *known, object *item) {
    object *type = type_of(item);
    if (type != known->dtensor)
        return type == known->tensor || type == known->parameter;
    object *local = PyObject_GetAttr(item, known->local_tensor);
    if (!local)
        PyErr_Clear();
    bool plain = local && type_of(local) == known->tensor;
    Py_DecRef(local);
    return plain;
}

/* Whether its keys are strings, and it leads to a tensor through dicts alone. */
static bool is_branch(const struct known *known, object *node, ssize_t depth) {
    if (type_of(node) != known->dict || depth >= MAX_DEPTH)
        return false;
    bool has_tensor = false;
    object *key, *item, *first_dict = NULL;
    for (ssize_t position = 0; PyDict_Next(node, &position, &key, &item);) {
        if (type_of(key) != known->str)
            return false;
        has_tensor = has_tensor || is_tensor(known, item);
        if (!has_tensor && !first_dict && type_of(item) == known->dict)
            first_dict = item;
    }
    /* Only one is tried, so that a dict which holds itself twice is not searched for ever. */
    return has_tensor || (first_dict && is_branch(known, first_dict, depth + 1));
}

EXPORTED int dcpd_walk(const struct known *known, object *node, object *path, object *leaves,
                       object *visit) {
    ssize_t depth = PyTuple_Size(path);
    if (!is_branch(known, node, depth))
        return 0;
    int r = 1;
    object *key, *item;
    for (ssize_t position = 0; r >= 0 && PyDict_Next(node, &position, &key, &item);) {
        /* A state_dict() may change the dict that it is in. */
        Py_IncRef(item);
        object *below = path_below(path, depth, key);
        if (!below) {
            r = -1;
        } else if (is_leaf(known, item)) {
            r = append_new(untracked(leaves), untracked(PyTuple_Pack(2, below, item)));
        } else if ((r = dcpd_walk(known, item, below, leaves, visit)) == 0) {
            object *result = PyObject_CallFunctionObjArgs(visit, item, below, NULL);
            r = result ? 0 : -1;
            Py_DecRef(result);
        }
        Py_DecRef(below);
        Py_DecRef(item);
    }
    return r < 0 ? r : 1;
}

enum labelling {
    LABELS_IGNORED,
    LABELS_LISTED,
    LABELS_COMPARED, /* with those of an earlier survey */
};

/* As _walk.py's _Findings. */
struct findings {
    object *labels, *meshes, *tensors, *others;
    uint64_t *addresses;
    int labelling;
};

struct survey {
    const struct known *known;
    const struct dl_exchange *exchange;
    const struct findings *findings;
    vec_u64 marks;
    object *last_mesh;
    ssize_t compared;
    bool differs;
};

/* A label is what marks cannot stand for, since an equal object may take its place. */
static bool add_label(struct survey *survey, object *label) {
    const struct findings *findings = survey->findings;
    if (findings->labelling != LABELS_COMPARED)
        return findings->labelling == LABELS_IGNORED || PyList_Append(findings->labels, label) == 0;
    object *earlier = PyList_GetItem(findings->labels, survey->compared++);
    if (!earlier || PyObject_RichCompareBool(earlier, label, PY_EQUAL) != 1) {
        PyErr_Clear();
        survey->differs = true;
    }
    return true;
}

/* These return false for a leaf that is not simple, perhaps with an exception. */

static bool has_no_hooks(const struct known *known, object *tensor) {
    object *own = PyObject_GetAttr(tensor, known->own_attributes);
    bool none = own && (PyDict_Size(own) == 0 || (!PyDict_GetItem(own, known->global_shape) &&
                                                  !PyDict_GetItem(own, known->write_items)));
    Py_DecRef(own);
    return none;
}

static bool mark_memory(struct survey *survey, object *tensor, uint64_t *address) {
    struct dl_tensor found;
    if (survey->exchange->describe(tensor, &found) != 0 || found.code == DL_COMPLEX ||
        (found.device_type != DL_CPU && found.device_type != DL_CUDA) ||
        (found.dims && !found.strides))
        return false;
    object *negated = PyObject_CallFunctionObjArgs(survey->known->is_neg, tensor, NULL);
    Py_DecRef(negated);
    size_t dims = (size_t)found.dims;
    uint64_t head[] = {
        (uint64_t)found.device_type << 32 | (uint32_t)found.device_id,
        dims << 32 | (uint64_t)found.lanes << 16 | (uint64_t)found.bits << 8 | found.code,
    };
    *address = (uintptr_t)found.data + found.byte_offset;
    return negated == survey->known->no && vec_append(&survey->marks, head, COUNT_OF(head)) &&
           vec_append(&survey->marks, found.shape, dims) &&
           vec_append(&survey->marks, found.strides, dims);
}

static bool label_with(struct survey *survey, object *spec, object *name) {
    object *label = PyObject_GetAttr(spec, name);
    bool ok = label && add_label(survey, label);
    Py_DecRef(label);
    return ok;
}

/* Placements of two kinds may call themselves equal, so their types are marked too. */
static bool mark_sharding(struct survey *survey, object *tensor) {
    const struct known *known = survey->known;
    const struct findings *findings = survey->findings;
    object *spec = PyObject_GetAttr(tensor, known->spec);
    object *mesh = spec ? PyObject_GetAttr(spec, known->mesh) : NULL;
    object *placements = mesh ? PyObject_GetAttr(spec, known->placements) : NULL;
    ssize_t count = placements ? PyTuple_Size(placements) : -1;
    bool ok = count >= 0 && vec_push(&survey->marks, (uintptr_t)mesh) &&
              (mesh == survey->last_mesh || PyList_Append(findings->meshes, mesh) == 0) &&
              add_label(survey, placements) && label_with(survey, spec, known->tensor_meta) &&
              label_with(survey, spec, known->shard_order);
    for (ssize_t i = 0; ok && i < count; i++)
        ok = vec_push(&survey->marks, (uintptr_t)type_of(PyTuple_GetItem(placements, i)));
    survey->last_mesh = ok ? mesh : NULL;
    Py_DecRef(placements);
    Py_DecRef(mesh);
    Py_DecRef(spec);
    return ok;
}

/* Returns a new reference to the tensor that has the leaf's memory, or NULL. */
static object *mark_leaf(struct survey *survey, object *leaf, uint64_t *address) {
    const struct known *known = survey->known;
    object *type = type_of(leaf), *local = NULL;
    bool simple = false;
    if (type == known->dtensor) {
        local = PyObject_GetAttr(leaf, known->local_tensor);
        simple = local && type_of(local) == known->tensor &&
                 (survey->findings->labelling == LABELS_IGNORED || mark_sharding(survey, leaf));
    } else if (type == known->tensor || type == known->parameter) {
        Py_IncRef(local = leaf);
        simple = has_no_hooks(known, leaf);
    }
    if (simple && mark_memory(survey, local, address))
        return local;
    Py_DecRef(local);
    return NULL;
}

static int survey_leaf(struct survey *survey, object *entry, ssize_t number) {
    const struct findings *findings = survey->findings;
    object *path = PyTuple_GetItem(entry, 0), *leaf = path ? PyTuple_GetItem(entry, 1) : NULL;
    if (!leaf || !add_label(survey, path))
        return -1;
    object *local = survey->exchange ? mark_leaf(survey, leaf, &findings->addresses[number]) : NULL;
    if (!local)
        PyErr_Clear();
    /* It also parts one leaf's marks from the next one's. */
    if (!vec_push(&survey->marks, UINT64_MAX - (local != NULL))) {
        Py_DecRef(local);
        PyErr_NoMemory();
        return -1;
    }
    if (local)
        return append_new(findings->tensors, local);
    findings->addresses[number] = 0;
    return PyList_Append(findings->tensors, survey->known->no) < 0
               ? -1
               : append_new(findings->others, PyLong_FromSsize_t(number));
}

/* Returns the marks, or False as soon as a label differs. `addresses` has room for `count`, the
 * length of the list. */
EXPORTED object *dcpd_survey(const struct known *known, object *leaves, ssize_t count,
                             const struct findings *findings) {
    struct survey survey = {known, PyCapsule_GetPointer(known->exchange, "dlpack_exchange_api"),
                            findings, .last_mesh = NULL};
    if (!survey.exchange || survey.exchange->major != DL_MAJOR || !survey.exchange->describe) {
        PyErr_Clear();
        survey.exchange = NULL;
    }
    untracked(findings->labels);
    untracked(findings->tensors);
    int r = 0;
    for (ssize_t number = 0; r == 0 && !survey.differs && number < count; number++) {
        object *entry = PyList_GetItem(leaves, number);
        r = entry ? survey_leaf(&survey, entry, number) : -1;
    }
    object *marks = NULL;
    if (r == 0 && survey.differs)
        Py_IncRef(marks = known->no);
    else if (r == 0)
        marks = PyBytes_FromStringAndSize((const char *)survey.marks.at,
                                          (ssize_t)(survey.marks.count * sizeof(uint64_t)));
    vec_free(&survey.marks);
    return marks;
}
