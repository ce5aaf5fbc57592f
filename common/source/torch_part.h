/* Extracts one object of a torch.save() archive as an archive of its own. */
#pragma once

#include "common/source/torch_file.h"

/* Appends an archive with the object and the bytes of the tensors in it. Fails with -ENOTSUP if
 * that would be too large to keep in a checkpoint index. Blocks. */
int torch_part_write(const struct torch_file *file, uint32_t object, struct buffer *out,
                     struct error *err);

/* Whether torch_part_write() made this archive from a tensor. */
bool torch_part_is_tensor(struct span archive);
