/* A layout that never changes, so that caches can identify it by its address. */
#pragma once

#include "common/tensor/layout.h"

/* References are counted on one thread; any thread may read the layout. */
struct shared_layout {
    unsigned references;
    size_t value_count; /* how many of the shards are values */
    struct layout layout;
};

/* On success the caller owns a reference to *out. */
int shared_layout_unpack(struct span bytes, struct shared_layout **out, struct error *err);
struct shared_layout *shared_layout_ref(struct shared_layout *shared);
void shared_layout_unref(struct shared_layout *shared);
