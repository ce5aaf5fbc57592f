/* A rank's layout, with the addresses and values that go with it. */
#pragma once

#include "client/lib/base/library.h"
#include "common/base/hash.h"
#include "common/copy/region.h"
#include "common/format/checkpoint_index.h"

struct held_shard {
    void *data, *stream;
    enum dcp_memory memory;
    size_t strides; /* the index of its first stride in dcp_state.strides */
};

struct dcp_state {
    atomic_uint references;
    atomic_bool busy; /* a request is using the state */
    struct layout layout;
    VEC(struct held_shard) held; /* for each shard, those of values included */
    VEC(int64_t) strides;
    VEC(struct buffer) values; /* for each leaf */
    VEC(bool) compare_all;     /* for each leaf up to the last that has been marked */
    size_t tensor_shards, gpu_shards;

    struct buffer packed; /* the layout as a packed message; empty after a change */
    struct hash hash;

    vec_u32 missing;
    bool described;
    struct checkpoint_id id;
    uint32_t saved_world_size;
    bool shapes_inferred;
    uint32_t scale_block, through_dtype;
};

/* Marks the state as busy, and keeps it alive until state_release(). Fails if it is busy
 * already. */
int state_acquire(dcp_state *state, struct error *err);
void state_release(dcp_state *state);

/* These skip the argument checks of the public functions. state_put_value() takes ownership of a
 * valid, encoded value. */
int state_add_shard(dcp_state *state, uint32_t leaf, const struct dcp_shard *shard,
                    struct error *err);
void state_put_value(dcp_state *state, uint32_t leaf, struct buffer encoded);

/* Both check their input and append its encoding. */
int state_encode_path(const struct dcp_key *keys, size_t depth, struct buffer *path,
                      struct error *err);
int state_encode_value(const struct dcp_value *value, struct buffer *out, struct error *err);

/* The result points into `encoded`, which must be a valid value. */
struct dcp_value state_decode_value(struct span encoded);
