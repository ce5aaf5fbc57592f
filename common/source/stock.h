/* The checkpoints of torch.distributed.checkpoint as a source: a pickled .metadata, and .distcp
 * files with an archive of torch.save() for each shard and value. */
#pragma once

#include "common/source/files.h"

#define STOCK_METADATA ".metadata"

int stock_stamp(struct store *store, struct checkpoint_stamp *stamp, struct error *err);
int stock_read(struct store *store, struct checkpoint_index *checkpoint_index, struct error *err);
