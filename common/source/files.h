/* What the readers of all kinds of checkpoint share. Every function that takes a store blocks. */
#pragma once

#include "common/format/checkpoint_index.h"

/* Enough to recognize a checkpoint that has been parsed before. */
struct checkpoint_stamp {
    struct checkpoint_id id; /* the same on every node */
    uint64_t changed;        /* changes with the sizes and times of the files that were parsed */
};

/* Derives an id for a foreign checkpoint, which has none. */
struct checkpoint_id checkpoint_id_from(struct span contents);

/* Calls store_read(), and fills `err` on failure. Also fails for a Git LFS pointer. */
int source_read(struct store *store, const char *name, uint64_t most, struct buffer *out,
                struct object_status *status, struct error *err);

/* Like source_read(), for a whole file. Fails if the file is larger than `limit`. */
int source_read_whole(struct store *store, const char *name, uint64_t limit, struct buffer *out,
                      struct object_status *status, struct error *err);

/* Puts the file's path in front of the message. */
int source_prefix_error(const struct store *store, const char *name, struct error *err);
