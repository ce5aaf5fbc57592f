/* The type Connection, which wraps a dcp_client. Only close() disconnects: dcp_disconnect() waits
 * for the saves in flight, which must not happen at a moment that the garbage collector chooses. */
#include "client/python/extension/extension.h"

struct client_object {
    PyObject base;
    dcp_client *client; /* NULL once it is closed */
};

static dcp_client **client_slot(PyObject *self) {
    return &((struct client_object *)self)->client;
}

static dcp_client *open_client(PyObject *self) {
    if (!*client_slot(self))
        raise_error(ENOTCONN, "the connection to dcpd was closed with its process group");
    return *client_slot(self);
}

static PyObject *client_new(PyTypeObject *type, PyObject *arguments,
                            PyObject *Py_UNUSED(keywords)) {
    struct dcp_options options = dcp_default_options();
    if (!PyArg_ParseTuple(arguments, "yzIIzp", &options.job, &options.attempt, &options.rank,
                          &options.world_size, &options.coordinator, &options.many_nodes))
        return NULL;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    int result;
    WITHOUT_GIL(result = dcp_connect(&options, client_slot(self)));
    if (succeeded(result))
        WITHOUT_GIL(dcp_keep_notices(*client_slot(self)));
    else
        Py_CLEAR(self);
    return self;
}

static PyObject *client_close(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    dcp_client *client = *client_slot(self);
    *client_slot(self) = NULL;
    WITHOUT_GIL(dcp_disconnect(client));
    return new_none();
}

static PyObject *client_is_open(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyBool_FromLong(*client_slot(self) != NULL);
}

static PyObject *client_ticket(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    dcp_client *client = open_client(self);
    return client ? PyUnicode_FromString(dcp_ticket(client)) : NULL;
}

/* ---- Saves and loads ---- */

static PyObject *client_save(PyObject *self, PyObject *arguments) {
    dcp_client *client;
    dcp_state *state;
    const char *folder;
    unsigned flags;
    struct dcp_export options = {0};
    PyObject *started = NULL;
    if (PyArg_ParseTuple(arguments, "O&yIO&", convert_state, &state, &folder, &flags,
                         convert_export_options, &options) &&
        (client = open_client(self))) {
        dcp_request *request = NULL;
        int result;
        WITHOUT_GIL(result = dcp_save_and_export(client, state, folder, flags,
                                                 options.out ? &options : NULL, &request));
        started = request_or_error(result, request);
    }
    export_options_free(&options);
    return started;
}

static PyObject *client_load(PyObject *self, PyObject *arguments) {
    dcp_client *client;
    dcp_state *state, *described = NULL;
    const char *folder;
    unsigned flags;
    PyObject *description;
    if (!PyArg_ParseTuple(arguments, "O&yIO", convert_state, &state, &folder, &flags,
                          &description) ||
        (description != Py_None && !convert_state(description, &described)) ||
        !(client = open_client(self)))
        return NULL;
    dcp_request *request = NULL;
    int result;
    WITHOUT_GIL(result = dcp_load(client, state, folder, flags, described, &request));
    return request_or_error(result, request);
}

static PyObject *client_refuse(PyObject *self, PyObject *arguments) {
    const char *reason;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "y#", &reason, &size))
        return NULL;
    dcp_client *client = *client_slot(self);
    if (client)
        WITHOUT_GIL(dcp_refuse(client, reason));
    return new_none();
}

/* The caller frees the array with PyMem_Free(). Its texts are borrowed from the tuple. */
static const char **convert_texts(PyObject *tuple, size_t *count) {
    Py_ssize_t size = PyTuple_Size(tuple);
    if (size < 0)
        return NULL;
    const char **texts = PyMem_Calloc((size_t)size, sizeof *texts);
    if (!texts)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; texts && i < size; i++) {
        if (!PyArg_Parse(PyTuple_GetItem(tuple, i), "y", &texts[i])) {
            PyMem_Free(texts);
            return NULL;
        }
    }
    *count = (size_t)size;
    return texts;
}

static PyObject *client_describe(PyObject *self, PyObject *arguments) {
    dcp_client *client;
    dcp_state *state;
    const char *folder, **keys = NULL;
    size_t key_count = 0;
    PyObject *names;
    int dtype, result;
    if (!PyArg_ParseTuple(arguments, "O&yOi", convert_state, &state, &folder, &names, &dtype) ||
        !(client = open_client(self)) ||
        (names != Py_None && !(keys = convert_texts(names, &key_count))))
        return NULL;
    dcp_request *request = NULL;
    WITHOUT_GIL(result = dcp_describe(client, state, folder, keys, key_count, dtype, &request));
    PyMem_Free(keys);
    return request_or_error(result, request);
}

static PyObject *client_list(PyObject *self, PyObject *arguments) {
    dcp_client *client;
    const char *folder;
    if (!PyArg_ParseTuple(arguments, "y", &folder) || !(client = open_client(self)))
        return NULL;
    dcp_request *request = NULL;
    int result;
    WITHOUT_GIL(result = dcp_list(client, folder, &request));
    return request_or_error(result, request);
}

static PyObject *client_export(PyObject *self, PyObject *arguments) {
    dcp_client *client;
    const char *folder;
    struct dcp_export options = {0};
    PyObject *started = NULL;
    if (PyArg_ParseTuple(arguments, "yO&", &folder, convert_export_options, &options) &&
        (client = open_client(self))) {
        dcp_request *request = NULL;
        int result;
        WITHOUT_GIL(result = dcp_export(client, folder, &options, &request));
        started = request_or_error(result, request);
    }
    export_options_free(&options);
    return started;
}

/* ---- Roots ---- */

static PyObject *client_root_open(PyObject *self, PyObject *arguments) {
    dcp_client *client;
    const char *root;
    struct dcp_root_options options = dcp_default_root_options();
    unsigned long long replica_rate, keep_every;
    if (!PyArg_ParseTuple(arguments, "ypiKIKp", &root, &options.snapshots, &options.replicas,
                          &replica_rate, &options.keep, &keep_every, &options.reader) ||
        !(client = open_client(self)))
        return NULL;
    options.replica_rate = replica_rate;
    options.keep_every = keep_every;
    int result;
    WITHOUT_GIL(result = dcp_root_open(client, root, &options));
    return none_or_error(result);
}

static PyObject *client_root_save(PyObject *self, PyObject *arguments) {
    dcp_client *client;
    dcp_state *state;
    int64_t step;
    unsigned flags;
    const char *pin;
    if (!PyArg_ParseTuple(arguments, "O&O&IO&", convert_state, &state, convert_step, &step, &flags,
                          convert_optional_text, &pin) ||
        !(client = open_client(self)))
        return NULL;
    dcp_request *request = NULL;
    int result;
    WITHOUT_GIL(result = dcp_root_save(client, state, step, flags, pin, &request));
    return request_or_error(result, request);
}

static PyObject *client_root_close(PyObject *self, PyObject *arguments) {
    dcp_client *client;
    unsigned flags;
    if (!PyArg_ParseTuple(arguments, "I", &flags) || !(client = open_client(self)))
        return NULL;
    dcp_request *request = NULL;
    int result;
    WITHOUT_GIL(result = dcp_root_close(client, flags, &request));
    return request_or_error(result, request);
}

static PyObject *client_resume_begin(PyObject *self, PyObject *argument) {
    dcp_client *client;
    int64_t step;
    if (!convert_step(argument, &step) || !(client = open_client(self)))
        return NULL;
    dcp_request *request = NULL;
    int result;
    WITHOUT_GIL(result = dcp_resume_begin(client, step, &request));
    return request_or_error(result, request);
}

static PyObject *client_resume_next(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    dcp_client *client = open_client(self);
    if (!client)
        return NULL;
    struct dcp_offer offer;
    int result;
    WITHOUT_GIL(result = dcp_resume_next(client, &offer));
    if (result <= 0)
        return none_or_error(result);
    return Py_BuildValue("LNy", (long long)offer.step, PyBool_FromLong(offer.in_memory),
                         offer.folder);
}

static PyObject *client_resume_damaged(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    dcp_client *client = open_client(self);
    return client ? PyLong_FromSize_t(dcp_resume_damaged(client)) : NULL;
}

static PyObject *client_resume_end(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    dcp_client *client = open_client(self);
    if (!client)
        return NULL;
    dcp_request *request = NULL;
    int result;
    WITHOUT_GIL(result = dcp_resume_end(client, &request));
    return request_or_error(result, request);
}

/* ---- Saves that are asked for from outside ---- */

static PyObject *call_with_client(PyObject *self, int (*function)(dcp_client *)) {
    dcp_client *client = open_client(self);
    if (!client)
        return NULL;
    int result;
    WITHOUT_GIL(result = function(client));
    return none_or_error(result);
}

static PyObject *client_steps_begin(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return call_with_client(self, dcp_steps_begin);
}

static PyObject *client_ask_save(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return call_with_client(self, dcp_ask_save);
}

static PyObject *client_steps_end(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    dcp_client *client = *client_slot(self);
    if (client)
        WITHOUT_GIL(dcp_steps_end(client));
    return new_none();
}

static PyObject *client_step(PyObject *self, PyObject *argument) {
    dcp_client *client;
    int64_t step;
    if (!convert_step(argument, &step) || !(client = open_client(self)))
        return NULL;
    int result;
    WITHOUT_GIL(result = dcp_step(client, step));
    return int_or_error(result);
}

/* This call takes no lock. It keeps the GIL, so no other thread can close the client meanwhile. */
static PyObject *client_request_save(PyObject *self, PyObject *arguments) {
    unsigned flags;
    if (!PyArg_ParseTuple(arguments, "I", &flags))
        return NULL;
    return PyLong_FromLong(dcp_request_save(*client_slot(self), flags));
}

bool client_type_init(PyObject *module) {
    static PyMethodDef methods[] = {
        {"close", client_close, METH_NOARGS, NULL},
        {"is_open", client_is_open, METH_NOARGS, NULL},
        {"ticket", client_ticket, METH_NOARGS, NULL},
        {"start_save", client_save, METH_VARARGS, NULL},
        {"start_load", client_load, METH_VARARGS, NULL},
        {"send_refusal", client_refuse, METH_VARARGS, NULL},
        {"start_describe", client_describe, METH_VARARGS, NULL},
        {"start_list", client_list, METH_VARARGS, NULL},
        {"start_export", client_export, METH_VARARGS, NULL},
        {"root_open", client_root_open, METH_VARARGS, NULL},
        {"start_root_save", client_root_save, METH_VARARGS, NULL},
        {"start_root_close", client_root_close, METH_VARARGS, NULL},
        {"start_resume_begin", client_resume_begin, METH_O, NULL},
        {"resume_next", client_resume_next, METH_NOARGS, NULL},
        {"count_damaged", client_resume_damaged, METH_NOARGS, NULL},
        {"start_resume_end", client_resume_end, METH_NOARGS, NULL},
        {"begin_steps", client_steps_begin, METH_NOARGS, NULL},
        {"end_steps", client_steps_end, METH_NOARGS, NULL},
        {"step", client_step, METH_O, NULL},
        {"ask_save", client_ask_save, METH_NOARGS, NULL},
        {"request_save", client_request_save, METH_VARARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, client_new},
        {Py_tp_dealloc, free_instance},
        {Py_tp_methods, methods},
        {0},
    };
    static PyType_Spec spec = {"dcpd._extension.Connection", sizeof(struct client_object), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    return add_type(module, &spec) != NULL;
}
