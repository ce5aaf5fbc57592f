/* What a stock checkpoint has pickled under one key, as leaves of a catalogue. */
#pragma once

#include "common/format/catalogue.h"

/* Plain containers are split as a save would split them, tensors included. Anything else becomes
 * one value of the type "torch.save", which holds the archive. `path` is scratch space that starts
 * with the key path. Blocks. */
int stock_add_value(struct catalogue *catalogue, struct store *store, struct buffer *path,
                    struct place place, uint64_t size, struct error *err);
