/* The type WalkCache, with which a walk over the same state as the last one is faster.
 *
 * It remembers the tensors of the last walk in their order. The walk reuses a remembered path after
 * checking every key of it, and only prefetches the remembered addresses. So the cache cannot
 * change a result, whatever has happened to the state. It keeps only keys alive. */
#pragma once

#include "client/python/extension/extension.h"
#include "common/base/vec.h"

struct walked_tensor {
    PyObject *path;
    const void *dict, *tensor, *local_tensor; /* These objects may have been freed. */
};

struct walk_cache {
    PyObject base;
    VEC(struct walked_tensor) tensors;
    size_t next; /* the position in `tensors` that this walk has reached */
};

extern PyTypeObject *walk_cache_type;

bool walk_cache_type_init(PyObject *module);

/* Returns a new reference to the tuple of `keys`, for the walk's next tensor, and remembers that
 * tensor. The `path` of `found` is ignored. */
PyObject *walk_cache_next_path(struct walk_cache *cache, PyObject *const *keys, Py_ssize_t depth,
                               struct walked_tensor found);
