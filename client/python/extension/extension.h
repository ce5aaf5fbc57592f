/* What the files of dcpd._extension share. dcpd/_extension.pyi documents the Python side.
 *
 * As everywhere in CPython, a function that fails returns NULL, false or -1 with an exception set.
 * Every call into libdcp that can wait, even if only for the client's mutex, releases the GIL. */
#pragma once

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#include "client/include/dcp.h"

#define WITHOUT_GIL(...)                                   \
    do {                                                   \
        PyThreadState *saved_thread = PyEval_SaveThread(); \
        __VA_ARGS__;                                       \
        PyEval_RestoreThread(saved_thread);                \
    } while (0)

/* Use this instead of Py_RETURN_NONE. In the headers of Python 3.12 that macro takes no reference,
 * which is wrong for the older interpreters that load the same binary. */
static inline PyObject *new_none(void) {
    return Py_NewRef(Py_None);
}

/* ---- errors.c ---- */

bool errors_init(void);
/* Raises CheckpointError with a positive errno and a format of PyUnicode_FromFormat(). */
PyObject *raise_error(int code, const char *format, ...);
/* Given a result of libdcp, these raise CheckpointError with dcp_last_error() if it is negative. */
bool succeeded(int result);
PyObject *none_or_error(int result);
PyObject *int_or_error(int result);

/* ---- arguments.c: converters for the "O&" of PyArg_ParseTuple() ---- */

/* Bytes or None, to a `const char *` that is borrowed from the argument, or NULL. */
int convert_optional_text(PyObject *argument, void *out);
/* An integer to an int64_t. Anything else raises CheckpointError. */
int convert_step(PyObject *argument, void *out);
/* An ExportOptions or None, to a zeroed struct dcp_export, whose `out` stays NULL for None. The
 * texts are borrowed. The caller calls export_options_free(), even after a failure. */
int convert_export_options(PyObject *argument, void *out);
void export_options_free(struct dcp_export *options);

/* ---- state.c, request.c, client.c: the types ---- */

bool state_type_init(PyObject *module);
/* Converts a State to a `dcp_state *`. */
int convert_state(PyObject *argument, void *out);

bool request_type_init(PyObject *module);
/* Returns a Request that owns `request`, or raises if `result`, which started it, is negative. */
PyObject *request_or_error(int result, dcp_request *request);

bool client_type_init(PyObject *module);

/* ---- objects.c ---- */

/* Creates a type and adds it to the module. The result lives as long as the process. */
PyTypeObject *add_type(PyObject *module, PyType_Spec *spec);
/* The last step of the tp_dealloc of such a type. */
void free_instance(PyObject *self);
/* Returns a new reference to an attribute of a module, which is imported if necessary. */
PyObject *import_from(const char *module, const char *name);
/* Appends `item` and releases it. `item` may be the NULL of a call that has failed. */
bool append_new(PyObject *list, PyObject *item);

/* ---- walk.c, scan.c: the loops that run once for each tensor ---- */

PyObject *walk_dicts(PyObject *module, PyObject *arguments);
PyObject *scan_leaves(PyObject *module, PyObject *arguments);

/* ---- encode.c ---- */

PyObject *encode_plain(PyObject *module, PyObject *arguments);
