/* Finding out what kind of checkpoint a folder holds, and reading its catalogue. All of it blocks.
 */
#pragma once

#include "common/format/catalogue.h"

/* Enough to tell that a checkpoint is one that has been parsed before. */
struct checkpoint_stamp {
    struct checkpoint_id id; /* the same on every node */
    uint64_t changed;        /* stands for the sizes and times of the files that were parsed */
};

/* Both give -ENOENT if the folder holds no checkpoint. On success the caller owns a reference to
 * *out. */
int checkpoint_stamp(const struct folder *folder, struct checkpoint_stamp *stamp,
                     struct error *err);
int checkpoint_open(const struct folder *folder, struct catalogue **out, struct error *err);

/* For the readers of each kind. */

/* An id for a checkpoint that has none. */
struct checkpoint_id checkpoint_id_from(struct span contents);

/* folder_read() with a message, which also recognizes a Git LFS pointer. */
int source_read(const struct folder *folder, const char *name, uint64_t most, struct buffer *out,
                struct file_status *status, struct error *err);

/* The same for all of a file, which must be within the limit. */
int source_read_whole(const struct folder *folder, const char *name, uint64_t limit,
                      struct buffer *out, struct file_status *status, struct error *err);

/* Puts the file's path in front of the message. */
int source_blame(const struct folder *folder, const char *name, struct error *err);
