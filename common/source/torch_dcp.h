/* Reads the checkpoints of torch DCP (torch.distributed.checkpoint): a pickled .metadata, and
 * .distcp files with an archive of torch.save() for each shard and value. */
#pragma once

#include "common/source/files.h"

#define TORCH_DCP_METADATA ".metadata"

int torch_dcp_stamp(struct store *store, struct checkpoint_stamp *stamp, struct error *err);
int torch_dcp_read(struct store *store, struct checkpoint_index *checkpoint_index,
                   struct error *err);
