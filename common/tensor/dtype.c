#include "common/tensor/dtype.h"

#include "common/base/util.h"

/* Manifests store the positions in this table, so only append to it. */
static const struct dtype dtypes[] = {
    {NULL, NULL, 0},
    {"bool", "BOOL", 1},
    {"uint8", "U8", 1},
    {"int8", "I8", 1},
    {"uint16", "U16", 2},
    {"int16", "I16", 2},
    {"uint32", "U32", 4},
    {"int32", "I32", 4},
    {"uint64", "U64", 8},
    {"int64", "I64", 8},
    {"float16", "F16", 2},
    {"bfloat16", "BF16", 2},
    {"float32", "F32", 4},
    {"float64", "F64", 8},
    {"complex32", NULL, 4},
    {"complex64", "C64", 8},
    {"complex128", NULL, 16},
    {"float8_e4m3fn", "F8_E4M3", 1},
    {"float8_e5m2", "F8_E5M2", 1},
    {"float8_e4m3fnuz", "F8_E4M3FNUZ", 1},
    {"float8_e5m2fnuz", "F8_E5M2FNUZ", 1},
    {"float8_e8m0fnu", "F8_E8M0", 1},
    {"float8_e5m3fnu", NULL, 1},
    {"float4_e2m1fn_x2", "F4", 1},
    {"bcomplex32", NULL, 4},
    {"bits8", NULL, 1},
    {"bits16", NULL, 2},
    {"bits1x8", NULL, 1},
    {"bits2x4", NULL, 1},
    {"bits4x2", NULL, 1},
    {"uint1", NULL, 1},
    {"uint2", NULL, 1},
    {"uint3", NULL, 1},
    {"uint4", NULL, 1},
    {"uint5", NULL, 1},
    {"uint6", NULL, 1},
    {"uint7", NULL, 1},
    {"int1", NULL, 1},
    {"int2", NULL, 1},
    {"int3", NULL, 1},
    {"int4", NULL, 1},
    {"int5", NULL, 1},
    {"int6", NULL, 1},
    {"int7", NULL, 1},
};

const struct dtype *dtype_get(unsigned number) {
    return number > 0 && number < COUNT_OF(dtypes) ? &dtypes[number] : NULL;
}

unsigned dtype_by_name(const char *name) {
    for (unsigned number = 1; number < COUNT_OF(dtypes); number++)
        if (strcmp(name, dtypes[number].name) == 0)
            return number;
    return 0;
}

unsigned dtype_by_safetensors(const char *name) {
    for (unsigned number = 1; number < COUNT_OF(dtypes); number++)
        if (dtypes[number].safetensors && strcmp(name, dtypes[number].safetensors) == 0)
            return number;
    return 0;
}
