/* The checkpoints of torch.distributed.checkpoint as a source: a pickled .metadata, and .distcp
 * files with an archive of torch.save() for each shard and value. */
#pragma once

#include "common/source/source.h"

#define STOCK_METADATA ".metadata"

int stock_stamp(const struct folder *folder, struct checkpoint_stamp *stamp, struct error *err);
int stock_read(const struct folder *folder, struct catalogue *catalogue, struct error *err);
