#include "client/python/extension/torch_types.h"

struct torch_types torch;

static const struct dl_exchange *find_exchange(void) {
    PyObject *capsule =
        PyObject_GetAttrString((PyObject *)torch.tensor, "__dlpack_c_exchange_api__");
    /* DLPack requires the table to live as long as the process. */
    const struct dl_exchange *exchange =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    PyErr_Clear();
    return exchange && exchange->major == DL_MAJOR && exchange->describe ? exchange : NULL;
}

static bool intern(PyObject **name, const char *text) {
    return (*name = PyUnicode_InternFromString(text)) != NULL;
}

bool torch_types_init(void) {
    if (!(torch.tensor = (PyTypeObject *)import_from("torch", "Tensor")) ||
        !(torch.parameter = (PyTypeObject *)import_from("torch.nn", "Parameter")) ||
        !(torch.is_neg = PyObject_GetAttrString((PyObject *)torch.tensor, "is_neg")))
        return false;
    torch.exchange = find_exchange();
    return intern(&torch.names.dict, "__dict__") &&
           intern(&torch.names.local_tensor, "_local_tensor") &&
           intern(&torch.names.spec, "_spec") && intern(&torch.names.tensor_meta, "tensor_meta") &&
           intern(&torch.names.placements, "placements") && intern(&torch.names.mesh, "mesh") &&
           intern(&torch.names.shard_order, "shard_order") &&
           intern(&torch.names.global_shape, "global_shape") &&
           intern(&torch.names.create_write_items, "__create_write_items__");
}

void torch_types_find_dtensor(void) {
    if (torch.dtensor)
        return;
    PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch.distributed.tensor");
    if (module && !(torch.dtensor = (PyTypeObject *)PyObject_GetAttrString(module, "DTensor")))
        PyErr_Clear(); /* The module is still being imported. */
}
