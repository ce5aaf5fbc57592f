/* Opening a folder for a client that cannot hand over a descriptor. */
#pragma once

#include "daemon/config/options.h"
#include "proto/client.pb-c.h"

/* Opens the folder, which must lie within a --root and be reached from there without ".." or a
 * symbolic link. Fills in the rest of `folder`, and returns the descriptor. Blocks. */
int confined_open(const struct options *options, Pb__Folder *folder, bool create,
                  struct error *err);
