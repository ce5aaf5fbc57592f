/* A view is a virtual file: stored elements as they are after a conversion. A load reads it like
 * any other file, so only the reader knows about conversions. */
#pragma once

#include "common/base/vec.h"
#include "common/tensor/dtype.h"

enum view_kind {
    VIEW_NONE,
    VIEW_CAST,   /* all of a file, taken as elements of one dtype */
    VIEW_SCALED, /* one tensor, times a scale for each block of its last two dimensions */
    VIEW_MXFP4,  /* one tensor of 4-bit numbers, with an exponent for each block_columns of them */
};

/* The struct has no padding, so that equal views have equal bytes. */
struct view {
    uint32_t kind;
    uint8_t from, through, to, scale_type; /* dtypes; `through` may be 0 */
    uint32_t file, scale_file;
    uint64_t offset, scale_offset;
    uint64_t count; /* of the view's elements */
    uint64_t rows, columns, block_rows, block_columns;
};

typedef VEC(struct view) vec_views;

static inline uint64_t view_size(const struct view *view) {
    return view->count * dtype_get(view->to)->size;
}
