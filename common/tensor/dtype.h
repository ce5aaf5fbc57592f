/* Element types. Their numbers are those of enum dcp_dtype in dcp.h and are stored in manifests. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    DTYPE_MAX_SIZE = 16
};

/* The dtypes that the code refers to by name. */
enum {
    DTYPE_UINT8 = 2,
    DTYPE_FLOAT16 = 10,
    DTYPE_BFLOAT16,
    DTYPE_FLOAT32,
    DTYPE_FLOAT64,
    DTYPE_E4M3 = 17,
    DTYPE_E5M2,
    DTYPE_E4M3_FNUZ,
    DTYPE_E5M2_FNUZ,
    DTYPE_E8M0,
    DTYPE_FLOAT4_PAIR = 23, /* safetensors counts its elements singly */
};

struct dtype {
    const char *name;        /* as PyTorch spells it */
    const char *safetensors; /* NULL if that format lacks it */
    uint8_t size;
};

/* Returns NULL for a number that is not a dtype. */
const struct dtype *dtype_get(unsigned number);

/* These return 0 for a name that is not a dtype. */
unsigned dtype_by_name(const char *name);
unsigned dtype_by_safetensors(const char *name);

/* Whether the safetensors reader of every supported PyTorch release loads a file with this
 * dtype. */
static inline bool dtype_is_portable(unsigned number) {
    return number <= DTYPE_E5M2 && dtype_get(number)->safetensors;
}

/* Whether it is an 8-bit type for weights, as opposed to one for scales. */
static inline bool dtype_is_fp8(unsigned number) {
    return number >= DTYPE_E4M3 && number <= DTYPE_E5M2_FNUZ;
}

/* Whether it is one of the floating-point types that are converted into each other. */
static inline bool dtype_is_float(unsigned number) {
    return (number >= DTYPE_FLOAT16 && number <= DTYPE_FLOAT64) ||
           (number >= DTYPE_E4M3 && number <= DTYPE_E8M0);
}
