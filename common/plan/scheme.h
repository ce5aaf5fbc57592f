/* The conventions by which checkpoints pair a quantized tensor with its scales. */
#pragma once

#include "common/format/checkpoint_index.h"

enum scheme_kind {
    SCHEME_SCALED,  /* floats, which are multiplied by their scales */
    SCHEME_GROUPED, /* MXFP4, with the bytes of each group in a dimension of their own */
    SCHEME_PACKED,  /* MXFP4 in rows */
    SCHEME_UNKNOWN, /* FP8 that cannot be scaled. Its "scale" is a tensor that may be one. */
};

struct scheme {
    enum scheme_kind kind;
    const char *data, *scale; /* how their names end */
    const char *scaled;       /* how the result's does */
};

/* The scheme that a stored leaf's name and dtype fit, or NULL. Sets *scale, perhaps to NO_INDEX. */
const struct scheme *scheme_of(const struct checkpoint_index *checkpoint_index, uint32_t leaf,
                               uint32_t *scale);

/* The packed leaf whose scaled self has this dotted name, or NO_INDEX. */
uint32_t scheme_find_packed(const struct checkpoint_index *checkpoint_index, struct span name);
