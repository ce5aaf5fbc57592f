#include "common/tensor/shared_layout.h"

#include "common/tensor/layout_wire.h"

int shared_layout_unpack(struct span bytes, struct shared_layout **out, struct error *err) {
    struct shared_layout *shared = calloc(1, sizeof *shared);
    if (!shared)
        return error_memory(err);
    shared->references = 1;
    int r = layout_unpack(&shared->layout, bytes, err);
    if (r < 0) {
        shared_layout_unref(shared);
        return r;
    }
    for (size_t i = 0; i < shared->layout.shards.count; i++)
        shared->value_count += layout_is_value(&shared->layout, shared->layout.shards.at[i].leaf);
    *out = shared;
    return 0;
}

struct shared_layout *shared_layout_ref(struct shared_layout *shared) {
    shared->references++;
    return shared;
}

void shared_layout_unref(struct shared_layout *shared) {
    if (!shared || --shared->references)
        return;
    layout_free(&shared->layout);
    free(shared);
}
