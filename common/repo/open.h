/* Opening a checkpoint of any kind to read it. A reader changes nothing. Every function here
 *
 * blocks. */
#pragma once

#include "common/source/source.h"

/* Like source_stamp() and source_open(). If the store is a root, the error says which steps it
 * has. */
int checkpoint_stamp(struct store *store, const char *file, struct checkpoint_stamp *stamp,
                     struct error *err);
int checkpoint_open(struct store *store, const char *file, struct checkpoint_index **out,
                    struct error *err);

/* Asks retention to leave the checkpoint alone until the result, which may be NULL, is passed to
 * object_close(). If the store cannot guarantee that, a read may fail, but never gives other
 * bytes. */
struct object *checkpoint_keep(struct store *store);
