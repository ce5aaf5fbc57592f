/* What the walk uses of CPython's stable ABI and of DLPack's, neither of which may change. They are
 * declared here so that one library serves every Python and PyTorch, and builds without either. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

typedef struct python_object object;

void Py_IncRef(object *);
void Py_DecRef(object *);
void PyErr_Clear(void);
object *PyErr_NoMemory(void);

/* These return a new reference, or NULL with an exception. */
object *PyObject_Type(object *);
object *PyObject_GetAttr(object *, object *name);
object *PyObject_CallFunctionObjArgs(object *, ...);
object *PyTuple_New(ssize_t);
object *PyTuple_Pack(ssize_t, ...);
object *PyLong_FromSsize_t(ssize_t);
object *PyBytes_FromStringAndSize(const char *, ssize_t);

/* These lend. */
object *PyTuple_GetItem(object *, ssize_t);
object *PyList_GetItem(object *, ssize_t);
object *PyDict_GetItem(object *, object *key);
int PyDict_Next(object *, ssize_t *position, object **key, object **item);

int PyTuple_SetItem(object *, ssize_t, object *taken);
int PyObject_RichCompareBool(object *, object *, int how);
void PyObject_GC_UnTrack(void *);
int PyList_Append(object *, object *);
int PyType_IsSubtype(object *, object *);
ssize_t PyTuple_Size(object *);
ssize_t PyDict_Size(object *);
void *PyCapsule_GetPointer(object *, const char *name);

enum {
    PY_EQUAL = 2,
    DL_MAJOR = 1,
    DL_CPU = 1,
    DL_CUDA = 2,
    DL_COMPLEX = 5,
};

struct dl_tensor {
    void *data;
    int32_t device_type, device_id, dims;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct dl_exchange {
    uint32_t major, minor;
    void *previous, *allocate, *export_owned, *import_owned;
    /* May be NULL. Fails with an exception. */
    int (*describe)(object *tensor, struct dl_tensor *out);
};
