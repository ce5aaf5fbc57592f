/* encode_plain(): encodes scalars, and lists and tuples of them, as docs/format.md describes.
 * dcpd/_values.py encodes all other values. */
#include "client/python/extension/extension.h"

#include <endian.h>

#include "common/base/vec.h"

static void add_head(struct buffer *out, char tag, uint64_t word) {
    word = htole64(word);
    buffer_add(out, &tag, 1);
    buffer_add(out, &word, sizeof word);
}

static void add_bytes(struct buffer *out, char tag, const char *data, Py_ssize_t size) {
    add_head(out, tag, (uint64_t)size);
    buffer_add(out, data, (size_t)size);
}

static void add_string(struct buffer *out, PyObject *string) {
    PyObject *encoded = PyUnicode_AsEncodedString(string, "utf-8", "surrogatepass");
    if (encoded)
        add_bytes(out, 's', PyBytes_AsString(encoded), PyBytes_Size(encoded));
    else
        out->failed = true;
    Py_XDECREF(encoded);
}

static bool add_value(struct buffer *out, PyObject *value, int levels);

static bool add_sequence(struct buffer *out, char tag, PyObject *sequence, int levels) {
    Py_ssize_t count = PySequence_Size(sequence);
    add_head(out, tag, (uint64_t)count);
    bool plain = true;
    for (Py_ssize_t i = 0; plain && !out->failed && i < count; i++) {
        PyObject *item = PySequence_GetItem(sequence, i);
        plain = item && add_value(out, item, levels - 1);
        Py_XDECREF(item);
    }
    return plain;
}

/* Returns false if the value is not plain, or has items more than `levels` deep. */
static bool add_value(struct buffer *out, PyObject *value, int levels) {
    if (levels < 0)
        return false;
    if (value == Py_None || PyBool_Check(value)) {
        buffer_add(out, value == Py_None ? "N" : value == Py_True ? "T" : "F", 1);
    } else if (PyLong_CheckExact(value)) {
        int overflow;
        add_head(out, 'i', (uint64_t)PyLong_AsLongLongAndOverflow(value, &overflow));
        return !overflow;
    } else if (PyFloat_CheckExact(value)) {
        double real = PyFloat_AsDouble(value);
        uint64_t bits;
        memcpy(&bits, &real, sizeof bits);
        add_head(out, 'f', bits);
    } else if (PyUnicode_CheckExact(value)) {
        add_string(out, value);
    } else if (PyBytes_CheckExact(value)) {
        add_bytes(out, 'b', PyBytes_AsString(value), PyBytes_Size(value));
    } else if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
        return add_sequence(out, PyList_CheckExact(value) ? 'l' : 't', value, levels);
    } else {
        return false;
    }
    return true;
}

PyObject *encode_plain(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *value, *result = NULL;
    int levels;
    if (!PyArg_ParseTuple(arguments, "Oi", &value, &levels))
        return NULL;
    struct buffer out = {0};
    bool plain = add_value(&out, value, levels);
    if (!PyErr_Occurred() && out.failed)
        PyErr_NoMemory();
    if (!PyErr_Occurred())
        result = plain ? PyBytes_FromStringAndSize(buffer_text(&out), (Py_ssize_t)out.count)
                       : new_none();
    buffer_free(&out);
    return result;
}
