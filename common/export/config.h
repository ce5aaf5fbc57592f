/* Making a model's config.json agree with its weights. */
#pragma once

#include "common/base/vec.h"

struct config_changes {
    const char *dtype; /* as PyTorch spells it; NULL to leave the dtype unchanged */
    bool drop_quantization;
};

/* Appends the valid JSON object `text` with these changes, and without "transformers_weights",
 * which names a file of weights. Everything else keeps its spelling, since Python tells 1 from 1.0
 * and reads NaN. */
void config_rewrite(struct span text, const struct config_changes *changes, struct buffer *out);
