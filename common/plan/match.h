/* Which stored leaf a wanted one is loaded from, and how it is converted on the way. */
#pragma once

#include "common/format/checkpoint_index.h"
#include "common/plan/view.h"

struct load_options {
    bool allow_missing;
    uint32_t world_size; /* that rank-local leaves must have been saved under, or 0 for any */

    bool as_stored;       /* apply no scales */
    uint32_t scale_block; /* 0 for the checkpoint's own, or else 128 */
    unsigned through;     /* a dtype that scaled numbers are rounded to first, or 0 */
};

struct match {
    uint32_t leaf;    /* NO_INDEX if it is missing and may be */
    uint32_t scale;   /* NO_INDEX unless one is applied */
    struct view view; /* without a file, offset or count if it is a cast */
};

int match_leaf(const struct checkpoint_index *checkpoint_index, const struct layout *wanted,
               uint32_t leaf, const struct load_options *options, struct match *match,
               struct error *err);

/* Adds the sub-trees with the dotted names `keys`, or all if that is NULL, to an empty layout, as a
 * load without a template would want them. With a `dtype`, floating-point tensors have that, and
 * quantized ones are there as their scaled selves. Appends each one's stored leaf to `leaves`. */
int match_offer(const struct checkpoint_index *checkpoint_index, const struct blobs *keys,
                unsigned dtype, struct layout *offer, vec_u32 *leaves, struct error *err);
