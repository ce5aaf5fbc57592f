/* The part of DLPack's ABI, major version 1, through which the scan reads a tensor's layout.
 * It is declared here because no supported distribution packages a dlpack.h with the exchange API,
 * and the extension is built without PyTorch. The scan checks the version at run time. */
#pragma once

#include <stdint.h>

enum {
    DL_MAJOR = 1,
    DL_CPU = 1,
    DL_CUDA = 2,
    DL_COMPLEX = 5,
};

/* DLTensor. */
struct dl_tensor {
    void *data;
    int32_t device_type, device_id, dims;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

/* The start of DLPackExchangeAPI. */
struct dl_exchange {
    uint32_t major, minor;
    void *previous, *allocate, *export_owned, *import_owned;
    /* May be NULL. On failure it returns nonzero, with a Python exception set. */
    int (*describe)(void *tensor, struct dl_tensor *out);
};
