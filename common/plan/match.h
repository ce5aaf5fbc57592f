/* Finds the stored leaf from which a wanted leaf is loaded, and how it is converted on the way. */
#pragma once

#include "common/format/checkpoint_index.h"
#include "common/plan/view.h"

struct load_options {
    bool allow_missing;
    uint32_t world_size; /* that rank-local leaves must have been saved with, or 0 for any */

    bool as_stored;       /* apply no scales */
    uint32_t scale_block; /* 0 for the checkpoint's own, or else 128 */
    unsigned through;     /* a dtype that scaled numbers are rounded to first, or 0 */
};

struct match {
    uint32_t leaf;    /* NO_INDEX if the leaf is missing and that is allowed */
    uint32_t scale;   /* the leaf of the scale; NO_INDEX unless one is applied */
    struct view view; /* for a cast, its file, offset and count are not set */
};

int match_leaf(const struct checkpoint_index *checkpoint_index, const struct layout *wanted,
               uint32_t leaf, const struct load_options *options, struct match *match,
               struct error *err);

/* Describes what a load without a template gets. Adds the sub-trees with the dotted names `keys`,
 * or everything if `keys` is NULL, to the empty layout `offer`. With a `dtype`, floating-point
 * tensors get that dtype, and quantized tensors appear as they are after scaling. Appends the
 * stored leaf of each added leaf to `leaves`. */
int match_offer(const struct checkpoint_index *checkpoint_index, const struct blobs *keys,
                unsigned dtype, struct layout *offer, vec_u32 *leaves, struct error *err);
