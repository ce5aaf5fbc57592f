/* Finds out what kind of checkpoint a folder holds, and reads its checkpoint index. Both functions
 * block. */
#pragma once

#include "common/source/files.h"

/* `file` is NULL, or the one file in the folder that is to be loaded. Both give -ENOENT if the
 * folder holds no checkpoint. On success the caller owns a reference to *out. */
int source_stamp(struct store *store, const char *file, struct checkpoint_stamp *stamp,
                 struct error *err);
int source_open(struct store *store, const char *file, struct checkpoint_index **out,
                struct error *err);
