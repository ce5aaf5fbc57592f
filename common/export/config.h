/* Making a model's config.json agree with its weights. */
#pragma once

#include "common/base/vec.h"

struct config_changes {
    const char *dtype; /* as PyTorch spells it; NULL to leave it */
    bool drop_quantization;
};

/* Appends the valid JSON object `text` with these changes, and without the name of a file of
 * weights. All else keeps its spelling, since Python tells 1 from 1.0 and reads NaN. */
void config_rewrite(struct span text, const struct config_changes *changes, struct buffer *out);
