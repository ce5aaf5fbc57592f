#include "client/python/extension/walk_cache.h"

#include "client/python/extension/torch_types.h"

PyTypeObject *walk_cache_type;

static bool path_has_keys(PyObject *path, PyObject *const *keys, Py_ssize_t depth) {
    bool same = PyTuple_Size(path) == depth;
    for (Py_ssize_t i = 0; same && i < depth; i++)
        same = PyTuple_GetItem(path, i) == keys[i];
    return same;
}

PyObject *walk_cache_next_path(struct walk_cache *cache, PyObject *const *keys, Py_ssize_t depth,
                               struct walked_tensor found) {
    size_t position = cache->next;
    if (position + PREFETCH_DISTANCE < cache->tensors.count) {
        const struct walked_tensor *ahead = &cache->tensors.at[position + PREFETCH_DISTANCE];
        prefetch_object(ahead->path);
        prefetch_object(ahead->dict);
        prefetch_object(ahead->tensor);
        __builtin_prefetch(ahead->local_tensor);
    }
    if (position == cache->tensors.count && !vec_push(&cache->tensors, (struct walked_tensor){0}))
        return PyErr_NoMemory();
    PyObject *last = cache->tensors.at[position].path;
    found.path =
        last && path_has_keys(last, keys, depth) ? Py_NewRef(last) : pack_path(keys, depth);
    /* Allocating may have run the garbage collector, and so any code, even a rewind(). */
    if (!found.path || position >= cache->tensors.count)
        return found.path;
    last = cache->tensors.at[position].path;
    cache->tensors.at[position] = found;
    cache->next = position + 1;
    Py_XDECREF(last);
    return Py_NewRef(found.path);
}

static void truncate_cache(struct walk_cache *cache, size_t count) {
    while (cache->tensors.count > count)
        Py_XDECREF(cache->tensors.at[--cache->tensors.count].path);
}

static PyObject *cache_rewind(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    struct walk_cache *cache = (struct walk_cache *)self;
    truncate_cache(cache, cache->next);
    cache->next = 0;
    return new_none();
}

static void cache_dealloc(PyObject *self) {
    struct walk_cache *cache = (struct walk_cache *)self;
    truncate_cache(cache, 0);
    vec_free(&cache->tensors);
    free_instance(self);
}

bool walk_cache_type_init(PyObject *module) {
    static PyMethodDef methods[] = {
        {"rewind", cache_rewind, METH_NOARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_dealloc, cache_dealloc},
        {Py_tp_methods, methods},
        {0},
    };
    static PyType_Spec spec = {"dcpd._extension.WalkCache", sizeof(struct walk_cache), 0,
                               Py_TPFLAGS_DEFAULT, slots};
    return (walk_cache_type = add_type(module, &spec)) != NULL;
}
