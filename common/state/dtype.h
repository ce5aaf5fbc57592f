/* Element types. Their numbers are those of enum dcp_dtype in dcp.h and are stored in manifests. */
#pragma once

#include <stdint.h>

enum {
    DTYPE_MAX_SIZE = 16
};

struct dtype {
    const char *name;        /* as PyTorch spells it */
    const char *safetensors; /* NULL unless every supported stock reader can load it */
    uint8_t size;
};

/* NULL for a number that is no dtype. */
const struct dtype *dtype_get(unsigned number);

/* 0 for a name that is no dtype. */
unsigned dtype_by_name(const char *name);
