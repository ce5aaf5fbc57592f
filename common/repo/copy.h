/* Copying one of dcpd's checkpoints from any store to any other. Every block is checked as it is
 * read, and the copy is published like a save. */
#pragma once

#include "common/store/store.h"

/* Another thread may read the counts, and set `cancelled`. */
struct copy_progress {
    _Atomic uint64_t done, total; /* bytes */
    atomic_bool cancelled;
};

/* Copies the checkpoint, and gives the copy the `pins`. Returns 1 if it has copied, and 0 if `to`
 * already holds the same checkpoint. Blocks. */
int checkpoint_copy(struct store *from, struct store *to, const struct blobs *pins,
                    struct copy_progress *progress, struct error *err);
