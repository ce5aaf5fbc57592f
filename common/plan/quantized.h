/* The conventions by which safetensors files pair a quantized tensor with its scales. */
#pragma once

#include "common/plan/match.h"

struct scheme {
    enum view_kind kind;
    const char *data, *scale; /* how their names end */
    const char *scaled;       /* how the result's does */
};

/* The scheme that a stored leaf's name and dtype fit, or NULL. Sets *scale, perhaps to NO_INDEX. */
const struct scheme *quantized_scheme(const struct catalogue *catalogue, uint32_t leaf,
                                      uint32_t *scale);

/* The packed leaf whose scaled self has this dotted name, or NO_INDEX. */
uint32_t quantized_find(const struct catalogue *catalogue, struct span name);

/* Gives the shape after scaling, and returns its dimensions. */
unsigned quantized_shape(const struct catalogue *catalogue, const struct scheme *scheme,
                         uint32_t leaf, uint64_t *shape);

/* Completes the view of a match that has its leaf, scale and dtypes, or says what does not fit. */
int quantized_view(const struct catalogue *catalogue, const struct scheme *scheme,
                   const struct load_options *options, struct match *match, struct error *err);
