/* The module dcpd._extension: its constants, and the functions that need no client. */
#include "client/python/extension/extension.h"

#include "client/python/extension/torch_types.h"
#include "client/python/extension/walk_cache.h"
#include "common/base/util.h"

static PyObject *version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyUnicode_FromString(dcp_version());
}

static PyObject *dtype_number(PyObject *Py_UNUSED(module), PyObject *name) {
    Py_ssize_t size;
    const char *text = PyUnicode_AsUTF8AndSize(name, &size);
    return text ? PyLong_FromLong(dcp_dtype_by_name(text)) : NULL;
}

static PyObject *parse_setting(PyObject *arguments, int (*parse)(const char *, uint64_t *)) {
    const char *text, *setting;
    Py_ssize_t size;
    uint64_t number;
    if (!PyArg_ParseTuple(arguments, "y#s", &text, &size, &setting))
        return NULL;
    if (parse(text, &number) < 0)
        return raise_error(EINVAL, "%s: %s", setting, dcp_last_error());
    return PyLong_FromUnsignedLongLong(number);
}

static PyObject *parse_milliseconds(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return parse_setting(arguments, dcp_parse_time);
}

static PyObject *parse_bytes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return parse_setting(arguments, dcp_parse_size);
}

static PyObject *root_steps(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *root, *pin;
    if (!PyArg_ParseTuple(arguments, "yO&", &root, convert_optional_text, &pin))
        return NULL;
    int64_t *steps = NULL;
    size_t capacity;
    int count = 2048;
    /* The root may gain steps between two calls. */
    do {
        capacity = 2 * (size_t)count;
        PyMem_Free(steps);
        if (!(steps = PyMem_Calloc(capacity, sizeof *steps)))
            return PyErr_NoMemory();
        WITHOUT_GIL(count = dcp_root_steps(root, pin, steps, capacity));
    } while (count > 0 && (size_t)count > capacity);
    PyObject *list = succeeded(count) ? PyList_New(0) : NULL;
    for (int i = 0; list && i < count; i++)
        if (!append_new(list, PyLong_FromLongLong(steps[i])))
            Py_CLEAR(list);
    PyMem_Free(steps);
    return list;
}

static bool add_constants(PyObject *module) {
    static const struct {
        const char *name;
        long value;
    } constants[] = {
        {"KEY_LIST", DCP_KEY_LIST},
        {"KEY_TUPLE", DCP_KEY_TUPLE},
        {"KEY_RANK", DCP_KEY_RANK},
        {"MAX_DEPTH", DCP_MAX_DEPTH},
        {"STAGED", DCP_STAGED},
        {"DONE", DCP_DONE},
        {"COPIED", DCP_COPIED},
        {"FOREVER", DCP_FOREVER},
        {"CONFIRM", DCP_CONFIRM},
        {"TO_MEMORY", DCP_TO_MEMORY},
        {"DRY_RUN", DCP_REHEARSE},
        {"PREPARE", DCP_PREPARE},
        {"ALLOW_MISSING", DCP_ALLOW_MISSING},
        {"ALLOW_RESIZE", DCP_ALLOW_RESIZE},
        {"AS_STORED", DCP_AS_STORED},
        {"KEEP_WRAPPERS", DCP_KEEP_WRAPPERS},
        {"DISCARD_SOURCE", DCP_DISCARD_SOURCE},
        {"ASSUME_COMPLETE", DCP_ASSUME_COMPLETE},
        {"KEEP_SNAPSHOTS", DCP_KEEP_SNAPSHOTS},
        {"REPLICAS_IF_ROOM", DCP_REPLICAS_IF_ROOM},
        {"NEWEST", DCP_NEWEST},
        {"STEP_SAVE", DCP_STEP_SAVE},
        {"STEP_STOP", DCP_STEP_STOP},
    };
    for (size_t i = 0; i < COUNT_OF(constants); i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0)
            return false;
    return true;
}

PyMODINIT_FUNC PyInit__extension(void) {
    static PyMethodDef functions[] = {
        {"version", version, METH_NOARGS, NULL},
        {"dtype_number", dtype_number, METH_O, NULL},
        {"parse_milliseconds", parse_milliseconds, METH_VARARGS, NULL},
        {"parse_bytes", parse_bytes, METH_VARARGS, NULL},
        {"root_steps", root_steps, METH_VARARGS, NULL},
        {"encode_plain", encode_plain, METH_VARARGS, NULL},
        {"walk_dicts", walk_dicts, METH_VARARGS, NULL},
        {"scan_leaves", scan_leaves, METH_VARARGS, NULL},
        {0},
    };
    /* The files keep their types in static variables, so the module supports one interpreter. */
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT,
        .m_name = "dcpd._extension",
        .m_size = -1,
        .m_methods = functions,
    };
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        !(errors_init() && torch_types_init() && add_constants(module) && state_type_init(module) &&
          request_type_init(module) && client_type_init(module) && walk_cache_type_init(module)))
        Py_CLEAR(module);
    return module;
}
