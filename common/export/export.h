/* Writing a checkpoint's tensors, whole, as a Hugging Face folder. */
#pragma once

#include "common/format/checkpoint_index.h"
#include "common/store/folder_message.h"

struct export {
    Pb__Export *options;
    struct store *out, *copy_from; /* `copy_from` may be NULL */

    /* Other threads may read the counts, which are in bytes, and set `cancelled`. */
    _Atomic uint64_t done, total;
    atomic_bool cancelled;
};

/* Copies the options. Takes the descriptors of their two folders, even on failure. */
int export_new(const Pb__Export *options, int out, int copy_from, struct export **export,
               struct error *err);

/* At every point the output folder holds its old model or the new one. Blocks. */
int export_run(struct export *export, struct store *source,
               const struct checkpoint_index *checkpoint_index, struct error *err);

void export_free(struct export *export);
