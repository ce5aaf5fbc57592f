/* What the readers of all kinds of checkpoint share. Every function that takes a store blocks. */
#pragma once

#include "common/format/checkpoint_index.h"

/* Enough to tell that a checkpoint is one that has been parsed before. */
struct checkpoint_stamp {
    struct checkpoint_id id; /* the same on every node */
    uint64_t changed;        /* stands for the sizes and times of the files that were parsed */
};

/* An id for a checkpoint that has none. */
struct checkpoint_id checkpoint_id_from(struct span contents);

/* store_read() with a message, which also recognizes a Git LFS pointer. */
int source_read(struct store *store, const char *name, uint64_t most, struct buffer *out,
                struct object_status *status, struct error *err);

/* The same for all of a file, which must be within the limit. */
int source_read_whole(struct store *store, const char *name, uint64_t limit, struct buffer *out,
                      struct object_status *status, struct error *err);

/* Puts the file's path in front of the message. */
int source_blame(const struct store *store, const char *name, struct error *err);
