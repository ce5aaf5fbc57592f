/* Writing a checkpoint's tensors, whole, as a Hugging Face folder. */
#pragma once

#include "common/format/catalogue.h"
#include "common/storage/folder.h"

struct export {
    Pb__Export *options;
    struct folder out, copy_from; /* the second may be zeroed */

    /* For other threads. The first two count bytes. */
    _Atomic uint64_t done, total;
    atomic_bool cancelled;
};

/* Copies the options. Takes the descriptors of their two folders, even on failure. */
int export_new(const Pb__Export *options, int out, int copy_from, struct export **export,
               struct error *err);

/* At every point the output folder holds its old model or the new one. Blocks. */
int export_run(struct export *export, const struct folder *source,
               const struct catalogue *catalogue, uint64_t lock_wait_ms, struct error *err);

void export_free(struct export *export);
