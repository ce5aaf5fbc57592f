/* Turns libdcp's failures into dcpd.CheckpointError. */
#include "client/python/extension/extension.h"

static PyObject *checkpoint_error;

bool errors_init(void) {
    checkpoint_error = import_from("dcpd._errors", "CheckpointError");
    return checkpoint_error != NULL;
}

PyObject *raise_error(int code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    PyObject *message = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    PyObject *error = message ? PyObject_CallFunction(checkpoint_error, "Ni", message, code) : NULL;
    if (error)
        PyErr_SetObject(checkpoint_error, error);
    Py_XDECREF(error);
    return NULL;
}

bool succeeded(int result) {
    /* "%s" replaces the bytes of a path that are not UTF-8. */
    if (result < 0)
        raise_error(-result, "%s", dcp_last_error());
    return result >= 0;
}

PyObject *none_or_error(int result) {
    return succeeded(result) ? new_none() : NULL;
}

PyObject *int_or_error(int result) {
    return succeeded(result) ? PyLong_FromLong(result) : NULL;
}
