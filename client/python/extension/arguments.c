/* Converts Python arguments into what libdcp takes. */
#include "client/python/extension/extension.h"

int convert_optional_text(PyObject *argument, void *out) {
    char *text = NULL;
    if (argument != Py_None && PyBytes_AsStringAndSize(argument, &text, NULL) < 0)
        return false;
    *(const char **)out = text;
    return true;
}

int convert_step(PyObject *argument, void *out) {
    long long step = PyLong_AsLongLong(argument);
    if (step == -1 && PyErr_Occurred()) {
        if (PyErr_ExceptionMatches(PyExc_TypeError)) {
            PyErr_Clear();
            raise_error(EINVAL, "a step must be an integer, not %R", argument);
        } else if (PyErr_ExceptionMatches(PyExc_OverflowError)) {
            PyErr_Clear();
            raise_error(EINVAL, "the step %R does not fit in 64 bits", argument);
        }
        return false;
    }
    *(int64_t *)out = step;
    return true;
}

static bool convert_renames(PyObject *pairs, struct dcp_export *options) {
    Py_ssize_t count = PyTuple_Size(pairs);
    struct dcp_rename *renames = PyMem_Calloc((size_t)count, sizeof *renames);
    if (!renames)
        return PyErr_NoMemory() != NULL;
    options->renames = renames;
    options->rename_count = (size_t)count;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, i), "yy", &renames[i].from, &renames[i].to))
            return false;
    return true;
}

static bool convert_file_indexes(PyObject *pairs, struct dcp_export *options) {
    Py_ssize_t count = PyTuple_Size(pairs);
    struct dcp_file_index *indexes = PyMem_Calloc((size_t)count, sizeof *indexes);
    if (!indexes)
        return PyErr_NoMemory() != NULL;
    options->indexes = indexes;
    options->index_count = (size_t)count;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, i), "yI", &indexes[i].name, &indexes[i].index))
            return false;
    return true;
}

int convert_export_options(PyObject *argument, void *out) {
    if (argument == Py_None)
        return true;
    struct dcp_export *options = out;
    unsigned long long max_file_size;
    /* These are tuples, so no other thread can free their texts while the GIL is released. */
    PyObject *renames, *indexes;
    if (!PyArg_ParseTuple(argument, "yO&iKO!O!O&I", &options->out, convert_optional_text,
                          &options->key, &options->dtype, &max_file_size, &PyTuple_Type, &renames,
                          &PyTuple_Type, &indexes, convert_optional_text, &options->copy_from,
                          &options->flags))
        return false;
    options->size = sizeof *options;
    options->max_file_size = max_file_size;
    return convert_renames(renames, options) && convert_file_indexes(indexes, options);
}

void export_options_free(struct dcp_export *options) {
    PyMem_Free((void *)options->renames);
    PyMem_Free((void *)options->indexes);
}
