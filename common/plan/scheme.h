/* The conventions by which checkpoints pair a quantized tensor with its scales. */
#pragma once

#include "common/format/checkpoint_index.h"

enum scheme_kind {
    SCHEME_SCALED,  /* floats, which are multiplied by their scales */
    SCHEME_GROUPED, /* MXFP4, with the bytes of each group in a dimension of their own */
    SCHEME_PACKED,  /* MXFP4 in rows */
    /* FP8 that dcpd cannot scale; its "scale" is a tensor that only looks like one. */
    SCHEME_UNKNOWN,
};

struct scheme {
    enum scheme_kind kind;
    const char *data, *scale; /* the endings of the two tensors' names */
    const char *scaled;       /* the ending of the scaled result's name */
};

/* Returns the scheme that a stored leaf's name and dtype fit, or NULL. Sets *scale, possibly to
 * NO_INDEX. */
const struct scheme *scheme_of(const struct checkpoint_index *checkpoint_index, uint32_t leaf,
                               uint32_t *scale);

/* Returns the packed leaf that has this dotted name after scaling, or NO_INDEX. */
uint32_t scheme_find_packed(const struct checkpoint_index *checkpoint_index, struct span name);
