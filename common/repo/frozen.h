/* A file of frozen tensors is shared with an earlier step's if it has the same bytes. Only the
 * bytes decide: weights that claim to be frozen, such as averaged ones, may change at every step.
 */
#pragma once

#include "common/base/hash.h"
#include "common/format/file_names.h"
#include "common/store/store.h"

/* Such a file in place. A zeroed one is none. */
struct frozen_file {
    struct store *folder; /* a reference */
    struct file_name name;
    bool known; /* the next two are. Otherwise it is an earlier job's, and has to be read */
    struct hash hash;
    struct object_status status;
    bool changing; /* it differed from the one before it, so the next one will likely too */
};

/* A file's hash is that of its blocks' hashes, which can be taken in any order. */
void frozen_hash_blocks(struct span data, struct hash *blocks);
struct hash frozen_hash(const struct hash *blocks, uint64_t file_size);

/* The rest block. */

/* Fills a zeroed file with the one in the root's step that stands where `name` will, if there is
 * one.
 */
void frozen_file_find(struct frozen_file *file, struct store *root, int64_t step, const char *name);

/* Whether it is still there, untouched, with the bytes that have these hashes. */
bool frozen_file_matches(const struct frozen_file *file, const struct hash *blocks, uint64_t size);

/* Makes it stand for a file that has just been put in place. */
void frozen_file_replace(struct frozen_file *file, struct store *folder, struct file_name name,
                         struct hash hash);

void frozen_file_free(struct frozen_file *file);
