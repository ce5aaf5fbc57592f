/* A file of frozen tensors is shared with an earlier step if it has the same bytes there. Only the
 * bytes decide, because weights that claim to be frozen, such as averaged ones, may change at every
 * step. */
#pragma once

#include "common/base/hash.h"
#include "common/format/file_names.h"
#include "common/store/store.h"

/* A file of frozen tensors on storage. A zeroed struct stands for no file. */
struct frozen_file {
    struct store *folder; /* holds a reference */
    struct file_name name;
    /* `hash` and `status` are set; otherwise an earlier job wrote it, and it must be read. */
    bool known;
    struct hash hash;
    struct object_status status;
    bool changing; /* it differed from its predecessor, so its successor probably will too */
};

/* A file's hash is the hash of its blocks' hashes, which can be computed in any order. */
void frozen_hash_blocks(struct span data, struct hash *blocks);
struct hash frozen_hash(const struct hash *blocks, uint64_t file_size);

/* The remaining functions block. */

/* Fills a zeroed `file` with the counterpart of `name` in one of the root's steps, if there is
 * one. */
void frozen_file_find(struct frozen_file *file, struct store *root, int64_t step, const char *name);

/* Whether the file is still there, and has the bytes with these hashes. */
bool frozen_file_matches(const struct frozen_file *file, const struct hash *blocks, uint64_t size);

/* Makes `file` describe a file that has just been put in place. */
void frozen_file_replace(struct frozen_file *file, struct store *folder, struct file_name name,
                         struct hash hash);

void frozen_file_free(struct frozen_file *file);
