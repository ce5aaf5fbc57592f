/* Adds what a torch.save() archive holds to a checkpoint index, as leaves. The functions block. */
#pragma once

#include "common/format/checkpoint_index.h"

/* The type names of the values that stand for objects which are not split into leaves. */
#define TYPE_ARCHIVE "torch.save"    /* an archive, for Python's torch.load() */
#define TYPE_UNREADABLE "unreadable" /* a message that says why */

/* Adds a value of a torch DCP checkpoint, which is the archive at `place`, at or under `path`. The
 * value is split into leaves if it holds only plain containers and tensors. */
int torch_add_value(struct checkpoint_index *checkpoint_index, struct store *store,
                    struct buffer *path, struct place place, uint64_t size, struct error *err);

/* Adds a file of torch.save() and its dict. Each entry that is more than plain containers and
 * tensors becomes an archive of its own, so that the others load without it. */
int torch_add_file(struct checkpoint_index *checkpoint_index, struct store *store, const char *name,
                   struct error *err);

/* Adds a leaf that cannot be read. Only the loads that want it fail, with this cause. */
int torch_add_unreadable(struct checkpoint_index *checkpoint_index, const struct buffer *path,
                         const char *cause, struct error *err);

/* The `locate` function of a checkpoint index that has archives. */
int torch_locate(const struct checkpoint_index *checkpoint_index, struct store *store,
                 uint32_t shard, uint64_t *offset, uint64_t *strides, struct error *err);

/* Fails with the recorded cause if the leaf is unreadable. With `needed_as_tensor`, also fails for
 * a tensor that only torch.load() can build. */
int torch_check_leaf(const struct checkpoint_index *checkpoint_index, uint32_t leaf,
                     bool needed_as_tensor, struct error *err);
