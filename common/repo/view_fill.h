/* Computes `count` elements of a view, from its element `first` on. For MXFP4, both numbers are
 * even. */
#pragma once

#include "common/plan/view.h"

struct byte_range {
    uint64_t begin, end;
};

/* These return the bytes that the computation needs from the view's file, and from its file of
 * scales. */
struct byte_range view_data_range(const struct view *view, uint64_t first, uint64_t count);
struct byte_range view_scale_range(const struct view *view, uint64_t first, uint64_t count);

/* `stored` and `scales` hold those ranges. */
void view_fill(const struct view *view, uint64_t first, uint64_t count, const uint8_t *stored,
               const uint8_t *scales, uint8_t *out);
