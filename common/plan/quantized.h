/* Works out how a quantized tensor's scales cover it. */
#pragma once

#include "common/plan/match.h"
#include "common/plan/scheme.h"

/* Gives the shape after scaling, and returns its number of dimensions. */
unsigned quantized_shape(const struct checkpoint_index *checkpoint_index,
                         const struct scheme *scheme, uint32_t leaf, uint64_t *shape);

/* Completes the view of a match that has its leaf, scale and dtypes, or says what does not fit. */
int quantized_view(const struct checkpoint_index *checkpoint_index, const struct scheme *scheme,
                   const struct load_options *options, struct match *match, struct error *err);
