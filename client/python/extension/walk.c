/* walk_dicts(): lists the tensors in nested dicts. Whatever is unusual is left to Python. */
#include "client/python/extension/torch_types.h"
#include "client/python/extension/walk_cache.h"

struct walk {
    PyObject *leaves, *visit;
    struct walk_cache *cache;
    PyObject *keys[DCP_MAX_DEPTH]; /* the path to the current item */
};

static bool is_tensor(PyObject *item) {
    return Py_TYPE(item) == torch.dtensor || PyObject_TypeCheck(item, torch.tensor);
}

/* Returns the address of the plain tensor that has the item's memory, or NULL if there is none.
 * Any other subclass may stand for several tensors, so Python has to look at it. */
static const void *find_plain_tensor(PyObject *item) {
    if (Py_TYPE(item) != torch.dtensor)
        return Py_TYPE(item) == torch.tensor || Py_TYPE(item) == torch.parameter ? item : NULL;
    PyObject *local = PyObject_GetAttr(item, torch.names.local_tensor);
    if (!local)
        PyErr_Clear();
    const void *plain = local && Py_TYPE(local) == torch.tensor ? local : NULL;
    Py_XDECREF(local);
    return plain;
}

/* Whether the node is a dict whose keys are strings, and leads to a tensor through such dicts. */
static bool is_walkable(PyObject *node, Py_ssize_t depth) {
    if (!PyDict_CheckExact(node) || depth >= DCP_MAX_DEPTH)
        return false;
    bool has_tensor = false;
    PyObject *key, *item, *first_dict = NULL;
    for (Py_ssize_t position = 0; PyDict_Next(node, &position, &key, &item);) {
        if (!PyUnicode_CheckExact(key))
            return false;
        has_tensor = has_tensor || is_tensor(item);
        if (!has_tensor && !first_dict && PyDict_CheckExact(item))
            first_dict = item;
    }
    /* Searching every inner dict would take exponential time if a dict contains itself twice. */
    return has_tensor || (first_dict && is_walkable(first_dict, depth + 1));
}

static bool walk_dict(struct walk *walk, PyObject *dict, Py_ssize_t depth);

static bool walk_item(struct walk *walk, PyObject *dict, PyObject *item, Py_ssize_t depth) {
    const void *plain = find_plain_tensor(item);
    if (!plain && is_walkable(item, depth))
        return walk_dict(walk, item, depth);
    PyObject *path = plain ? walk_cache_next_path(walk->cache, walk->keys, depth,
                                                  (struct walked_tensor){NULL, dict, item, plain})
                           : pack_path(walk->keys, depth);
    if (!path)
        return false;
    PyObject *result = plain ? untracked(PyTuple_Pack(2, path, item))
                             : PyObject_CallFunctionObjArgs(walk->visit, item, path, NULL);
    Py_DECREF(path);
    bool ok = result && (!plain || PyList_Append(walk->leaves, result) == 0);
    Py_XDECREF(result);
    return ok;
}

static bool walk_dict(struct walk *walk, PyObject *dict, Py_ssize_t depth) {
    bool ok = true;
    PyObject *key, *item;
    for (Py_ssize_t position = 0; ok && PyDict_Next(dict, &position, &key, &item);) {
        /* A state_dict() that `visit` calls may remove the entry from its dict. */
        walk->keys[depth] = Py_NewRef(key);
        Py_INCREF(item);
        ok = walk_item(walk, dict, item, depth + 1);
        Py_DECREF(item);
        Py_DECREF(key);
    }
    return ok;
}

PyObject *walk_dicts(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *node, *path;
    struct walk walk;
    if (!PyArg_ParseTuple(arguments, "OO!O!OO!", &node, &PyTuple_Type, &path, &PyList_Type,
                          &walk.leaves, &walk.visit, walk_cache_type, &walk.cache))
        return NULL;
    torch_types_find_dtensor();
    Py_ssize_t depth = PyTuple_Size(path);
    if (!is_walkable(node, depth))
        return PyBool_FromLong(false);
    for (Py_ssize_t i = 0; i < depth; i++)
        walk.keys[i] = PyTuple_GetItem(path, i);
    untracked(walk.leaves);
    return walk_dict(&walk, node, depth) ? PyBool_FromLong(true) : NULL;
}
