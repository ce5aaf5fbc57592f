/* What the loops over tensors need of PyTorch. All of it is looked up at run time, so that one
 * binary serves every release of PyTorch. */
#pragma once

#include "client/python/extension/dlpack_abi.h"
#include "client/python/extension/extension.h"

struct torch_types {
    PyTypeObject *tensor, *parameter;
    PyTypeObject *dtensor;              /* NULL until the program has imported it */
    const struct dl_exchange *exchange; /* NULL if this PyTorch cannot describe tensors in C */
    PyObject *is_neg;                   /* the method Tensor.is_neg */
    /* Interned names of attributes. */
    struct {
        PyObject *dict, *local_tensor, *spec, *tensor_meta, *placements, *mesh, *shard_order;
        PyObject *global_shape, *create_write_items;
    } names;
};

extern struct torch_types torch;

bool torch_types_init(void);
/* Sets `torch.dtensor` if its module has been imported by now. That module is slow to import, and
 * a program that has not imported it has no DTensors. */
void torch_types_find_dtensor(void);

/* Stops the garbage collector from tracking a new container, which may be NULL and must never be
 * part of a cycle. The first collection after a walk would otherwise take as long as the walk. */
static inline PyObject *untracked(PyObject *container) {
    if (container)
        PyObject_GC_UnTrack(container);
    return container;
}

/* Returns a new tuple of the keys. */
static inline PyObject *pack_path(PyObject *const *keys, Py_ssize_t depth) {
    PyObject *path = PyTuple_New(depth);
    for (Py_ssize_t i = 0; path && i < depth; i++)
        PyTuple_SetItem(path, i, Py_NewRef(keys[i]));
    return untracked(path);
}

/* A training step leaves a state's objects out of the CPU's caches, and the loops would spend most
 * of their time waiting for memory. So they prefetch the addresses at which they last found the
 * objects of the tensor that is this many positions ahead. A stale address is harmless. */
enum {
    PREFETCH_DISTANCE = 6,
    CACHE_LINE_BYTES = 64,
};

/* GCC takes a function that only prefetches for one without effect, and removes its calls. */
#define ALWAYS_INLINE static inline __attribute__((always_inline))

ALWAYS_INLINE void prefetch_object(const void *object) {
    __builtin_prefetch(object);
    __builtin_prefetch((const void *)((uintptr_t)object + CACHE_LINE_BYTES - 1));
}
