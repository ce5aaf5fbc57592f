/* Boxes: an offset and an extent in each dimension of a tensor. */
#pragma once

#include "common/base/util.h"

enum {
    MAX_DIMS = 64
};

/* Borrows its numbers. */
struct box {
    unsigned dims;
    const uint64_t *offset, *extent;
};

/* Cannot overflow for the extents of a checked layout. */
static inline uint64_t volume_of(const uint64_t *extent, unsigned dims) {
    uint64_t volume = 1;
    for (unsigned d = 0; d < dims; d++)
        volume *= extent[d];
    return volume;
}

static inline uint64_t box_volume(struct box box) {
    return volume_of(box.extent, box.dims);
}

/* Stores the intersection of the boxes. Returns false if it is empty. */
static inline bool box_intersect(struct box a, struct box b, uint64_t *offset, uint64_t *extent) {
    for (unsigned d = 0; d < a.dims; d++) {
        uint64_t begin = MAX(a.offset[d], b.offset[d]);
        uint64_t end = MIN(a.offset[d] + a.extent[d], b.offset[d] + b.extent[d]);
        if (end <= begin)
            return false;
        offset[d] = begin;
        extent[d] = end - begin;
    }
    return true;
}

/* Orders by offset and then extent, a dimension at a time. */
static inline int box_compare(struct box a, struct box b) {
    for (unsigned d = 0; d < a.dims; d++) {
        if (a.offset[d] != b.offset[d])
            return COMPARE(a.offset[d], b.offset[d]);
        if (a.extent[d] != b.extent[d])
            return COMPARE(a.extent[d], b.extent[d]);
    }
    return 0;
}

/* Row-major strides, in elements. */
static inline void strides_of(const uint64_t *extent, unsigned dims, uint64_t *strides) {
    uint64_t stride = 1;
    for (unsigned d = dims; d--;) {
        strides[d] = stride;
        stride *= extent[d];
    }
}

/* Lists the dimensions from the largest stride to the smallest. */
static inline void order_by_stride(const uint64_t *strides, unsigned dims, uint8_t *order) {
    for (unsigned d = 0; d < dims; d++) {
        unsigned at = d;
        for (; at && strides[order[at - 1]] < strides[d]; at--)
            order[at] = order[at - 1];
        order[at] = (uint8_t)d;
    }
}
