/* What a torch.save() archive holds, as leaves of a checkpoint index. Blocks. */
#pragma once

#include "common/format/checkpoint_index.h"

/* The types of the values that stand for what is not split into leaves. */
#define TYPE_ARCHIVE "torch.save"    /* an archive, for Python's torch.load() */
#define TYPE_UNREADABLE "unreadable" /* a message that says why */

/* Adds one of a stock checkpoint's values, which is the archive at this place, at or under `path`.
 * It is split into leaves if it is only plain containers and tensors. */
int torch_add_value(struct checkpoint_index *checkpoint_index, struct store *store,
                    struct buffer *path, struct place place, uint64_t size, struct error *err);

/* Adds a file of torch.save() and its dict. Each entry that is more than plain containers and
 * tensors becomes an archive of its own, so that the others load without it. */
int torch_add_file(struct checkpoint_index *checkpoint_index, struct store *store, const char *name,
                   struct error *err);

/* Adds a leaf that fails, with this cause, only the loads that want it. */
int torch_add_unreadable(struct checkpoint_index *checkpoint_index, const struct buffer *path,
                         const char *cause, struct error *err);

/* The checkpoint index's `locate`. */
int torch_locate(const struct checkpoint_index *checkpoint_index, struct store *store,
                 uint32_t shard, uint64_t *offset, uint64_t *strides, struct error *err);

/* Fails, with the cause, if the leaf is unreadable; or if it is `needed_as_tensor` and is a tensor
 * that only torch.load() can build. */
int torch_check_leaf(const struct checkpoint_index *checkpoint_index, uint32_t leaf,
                     bool needed_as_tensor, struct error *err);
