/* The type Request, which owns a dcp_request. */
#include "client/python/extension/extension.h"

struct request_object {
    PyObject base;
    dcp_request *request; /* NULL once it is closed */
};

static PyTypeObject *request_type;

PyObject *request_or_error(int result, dcp_request *request) {
    if (!succeeded(result))
        return NULL;
    PyObject *self = PyType_GenericAlloc(request_type, 0);
    if (self)
        ((struct request_object *)self)->request = request;
    else
        WITHOUT_GIL(dcp_request_free(request));
    return self;
}

static dcp_request *open_request(PyObject *self) {
    dcp_request *request = ((struct request_object *)self)->request;
    if (!request)
        raise_error(ECANCELED, "the call was interrupted");
    return request;
}

static void free_request(PyObject *self) {
    dcp_request *request = ((struct request_object *)self)->request;
    ((struct request_object *)self)->request = NULL;
    if (request)
        WITHOUT_GIL(dcp_request_free(request));
}

static void request_dealloc(PyObject *self) {
    free_request(self);
    free_instance(self);
}

static PyObject *request_close(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    free_request(self);
    return new_none();
}

static PyObject *request_wait(PyObject *self, PyObject *arguments) {
    int milestone, result;
    long long timeout_ms;
    dcp_request *request;
    if (!PyArg_ParseTuple(arguments, "iL", &milestone, &timeout_ms) ||
        !(request = open_request(self)))
        return NULL;
    WITHOUT_GIL(result = dcp_wait(request, milestone, timeout_ms));
    return succeeded(result) ? PyBool_FromLong(result != DCP_PENDING) : NULL;
}

static PyObject *request_confirm(PyObject *self, PyObject *arguments) {
    const char *changed;
    Py_ssize_t size;
    dcp_request *request;
    if (!PyArg_ParseTuple(arguments, "z#", &changed, &size) || !(request = open_request(self)))
        return NULL;
    WITHOUT_GIL(dcp_request_confirm(request, changed));
    return new_none();
}

static PyObject *request_progress(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    uint64_t done, total;
    dcp_request *request = open_request(self);
    if (!request)
        return NULL;
    WITHOUT_GIL(dcp_request_progress(request, &done, &total));
    return Py_BuildValue("KK", (unsigned long long)done, (unsigned long long)total);
}

/* `get` gives texts that lie end to end, each followed by a NUL. */
static PyObject *list_texts(PyObject *self, size_t (*get)(dcp_request *, const char **)) {
    const char *texts;
    size_t size;
    dcp_request *request = open_request(self);
    if (!request)
        return NULL;
    WITHOUT_GIL(size = get(request, &texts));
    PyObject *list = PyList_New(0);
    for (size_t start = 0, length; list && start < size; start += length + 1) {
        length = strnlen(texts + start, size - start);
        if (!append_new(list, PyUnicode_DecodeUTF8(texts + start, (Py_ssize_t)length, "replace")))
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *request_names(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return list_texts(self, dcp_request_names);
}

static PyObject *request_notices(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return list_texts(self, dcp_request_notices);
}

static PyObject *request_warnings(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return list_texts(self, dcp_request_warnings);
}

static PyObject *request_report(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    struct dcp_report report = {.size = sizeof report};
    int result;
    dcp_request *request = open_request(self);
    if (!request)
        return NULL;
    WITHOUT_GIL(result = dcp_request_report(request, &report));
    if (result != -ENODATA && !succeeded(result))
        return NULL;
    return Py_BuildValue("{sKsKsdsdsdsd}", "bytes", (unsigned long long)report.bytes, "rank_bytes",
                         (unsigned long long)report.rank_bytes, "plan", report.plan, "copy",
                         report.copy, "write", report.write, "commit", report.commit);
}

static PyObject *request_skipped(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    int skipped;
    dcp_request *request = open_request(self);
    if (!request)
        return NULL;
    WITHOUT_GIL(skipped = dcp_request_skipped(request));
    return PyBool_FromLong(skipped);
}

static PyObject *request_step(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    int64_t step;
    dcp_request *request = open_request(self);
    if (!request)
        return NULL;
    WITHOUT_GIL(step = dcp_request_step(request));
    return PyLong_FromLongLong(step);
}

bool request_type_init(PyObject *module) {
    static PyMethodDef methods[] = {
        {"close", request_close, METH_NOARGS, NULL},
        {"wait", request_wait, METH_VARARGS, NULL},
        {"confirm", request_confirm, METH_VARARGS, NULL},
        {"progress", request_progress, METH_NOARGS, NULL},
        {"names", request_names, METH_NOARGS, NULL},
        {"notices", request_notices, METH_NOARGS, NULL},
        {"warnings", request_warnings, METH_NOARGS, NULL},
        {"report", request_report, METH_NOARGS, NULL},
        {"skipped", request_skipped, METH_NOARGS, NULL},
        {"step", request_step, METH_NOARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_dealloc, request_dealloc},
        {Py_tp_methods, methods},
        {0},
    };
    static PyType_Spec spec = {"dcpd._extension.Request", sizeof(struct request_object), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    return (request_type = add_type(module, &spec)) != NULL;
}
