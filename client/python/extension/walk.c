/* walk_dicts(): lists the tensors in nested dicts. Whatever is unusual is left to Python. */
#include "client/python/extension/torch_types.h"

enum walk_result {
    WALK_FAILED = -1,
    WALK_DECLINED, /* the node is no dict for this loop, and nothing was done */
    WALK_DONE,
};

static PyObject *extend_path(PyObject *path, Py_ssize_t depth, PyObject *key) {
    PyObject *longer = PyTuple_New(depth + 1);
    for (Py_ssize_t i = 0; longer && i <= depth; i++)
        PyTuple_SetItem(longer, i, Py_NewRef(i < depth ? PyTuple_GetItem(path, i) : key));
    return untracked(longer);
}

static bool is_tensor(PyObject *item) {
    return Py_TYPE(item) == torch.dtensor || PyObject_TypeCheck(item, torch.tensor);
}

/* Any other subclass may stand for several tensors, so Python has to look at it. */
static bool is_tensor_leaf(PyObject *item) {
    if (Py_TYPE(item) != torch.dtensor)
        return Py_TYPE(item) == torch.tensor || Py_TYPE(item) == torch.parameter;
    PyObject *local = PyObject_GetAttr(item, torch.names.local_tensor);
    if (!local)
        PyErr_Clear();
    bool plain = local && Py_TYPE(local) == torch.tensor;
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

static enum walk_result walk(PyObject *node, PyObject *path, PyObject *leaves, PyObject *visit);

static bool walk_item(PyObject *item, PyObject *path, PyObject *leaves, PyObject *visit) {
    if (is_tensor_leaf(item))
        return append_new(leaves, untracked(PyTuple_Pack(2, path, item)));
    enum walk_result result = walk(item, path, leaves, visit);
    if (result != WALK_DECLINED)
        return result == WALK_DONE;
    PyObject *returned = PyObject_CallFunctionObjArgs(visit, item, path, NULL);
    Py_XDECREF(returned);
    return returned != NULL;
}

static enum walk_result walk(PyObject *node, PyObject *path, PyObject *leaves, PyObject *visit) {
    Py_ssize_t depth = PyTuple_Size(path);
    if (!is_walkable(node, depth))
        return WALK_DECLINED;
    untracked(leaves);
    bool ok = true;
    PyObject *key, *item;
    for (Py_ssize_t position = 0; ok && PyDict_Next(node, &position, &key, &item);) {
        /* A state_dict() that `visit` calls may remove the item from its dict. */
        Py_INCREF(item);
        PyObject *item_path = extend_path(path, depth, key);
        ok = item_path && walk_item(item, item_path, leaves, visit);
        Py_XDECREF(item_path);
        Py_DECREF(item);
    }
    return ok ? WALK_DONE : WALK_FAILED;
}

PyObject *walk_dicts(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *node, *path, *leaves, *visit;
    if (!PyArg_ParseTuple(arguments, "OO!O!O", &node, &PyTuple_Type, &path, &PyList_Type, &leaves,
                          &visit))
        return NULL;
    torch_types_find_dtensor();
    enum walk_result result = walk(node, path, leaves, visit);
    return result == WALK_FAILED ? NULL : PyBool_FromLong(result == WALK_DONE);
}
