/* The leaves and shards of a rank, a node, a job or a checkpoint, without addresses or data.
 * Everything in a layout has been checked on its way in. A zeroed layout is empty. */
#pragma once

#include "common/base/intern.h"
#include "common/base/message.h"
#include "common/tensor/box.h"
#include "common/tensor/dtype.h"
#include "common/tensor/path.h"

enum {
    MAX_RANKS = 1 << 20,
    MAX_LEAVES = 1 << 24,
    MAX_SHARDS = 1 << 30,
    RECENT_BOXES = 64,
};

/* The replicas of a tensor up to this size are compared whole, and the lowest rank writes it. */
#define SMALL_TENSOR (64 * KIB)

/* A leaf's type is a dtype or one of these. */
enum {
    LEAF_VALUE = 0x80,
    LEAF_EMPTY_MAPPING = 0x81, /* a value that is dropped if other ranks have keys under its path */
};

struct leaf {
    uint8_t type, dims;
    bool frozen;    /* not being trained, and so likely to be the same at the next save */
    uint32_t shape; /* the index of its first extent in layout.shapes */
};

struct shard {
    uint32_t leaf, rank;
    size_t box; /* the index of its first number in layout.boxes */
};

struct layout {
    struct intern paths; /* numbered like the leaves */
    VEC(struct leaf) leaves;
    vec_u64 shapes;
    VEC(struct shard) shards;
    vec_u64 boxes;
    /* Indexes of recent boxes, by hash. A model's layers repeat, so most shards can share a box. */
    size_t recent[RECENT_BOXES];
};

/* Returns 1 if the leaf is new, 0 if its path was there already with any type, or an error. */
int layout_add_leaf(struct layout *layout, struct span path, unsigned type, unsigned dims,
                    const uint64_t *shape, uint32_t *leaf, struct error *err);
/* Like layout_add_leaf(), with a leaf of another layout. */
int layout_copy_leaf(struct layout *layout, const struct layout *from, uint32_t from_leaf,
                     uint32_t *leaf, struct error *err);
int layout_add_shard(struct layout *layout, uint32_t leaf, uint32_t rank, const uint64_t *offset,
                     const uint64_t *extent, struct error *err);

/* Appends all of `from`'s shards in their order, and assigns them to `rank` unless that is
 * NO_INDEX. Fails if the two layouts disagree about a leaf. */
int layout_merge(struct layout *layout, const struct layout *from, uint32_t rank,
                 struct error *err);

int layout_check_count(size_t leaves, struct error *err);

void layout_free(struct layout *layout);

/* The shards of leaf n are shards[starts[n]] up to shards[starts[n + 1]], in the layout's order. */
struct leaf_index {
    uint32_t *starts, *shards;
};

bool leaf_index_build(struct leaf_index *index, const struct layout *layout);
void leaf_index_free(struct leaf_index *index);

/* "a float32 tensor of shape [4, 3]" or "a value" */
struct shown show_leaf(const struct layout *layout, uint32_t leaf);

static inline bool layout_is_value(const struct layout *layout, uint32_t leaf) {
    return layout->leaves.at[leaf].type >= LEAF_VALUE;
}

static inline struct span layout_path(const struct layout *layout, uint32_t leaf) {
    return blobs_get(&layout->paths.keys, leaf);
}

static inline struct shown show_name(const struct layout *layout, uint32_t leaf) {
    return show_path(layout_path(layout, leaf));
}

static inline const uint64_t *layout_shape(const struct layout *layout, uint32_t leaf) {
    return layout->shapes.at + layout->leaves.at[leaf].shape;
}

/* Returns 0 for a value. */
static inline unsigned layout_element_size(const struct layout *layout, uint32_t leaf) {
    return layout_is_value(layout, leaf) ? 0 : dtype_get(layout->leaves.at[leaf].type)->size;
}

static inline uint64_t layout_leaf_bytes(const struct layout *layout, uint32_t leaf) {
    return volume_of(layout_shape(layout, leaf), layout->leaves.at[leaf].dims) *
           layout_element_size(layout, leaf);
}

static inline struct box layout_box(const struct layout *layout, size_t shard) {
    const struct shard *at = &layout->shards.at[shard];
    unsigned dims = layout->leaves.at[at->leaf].dims;
    const uint64_t *numbers = layout->boxes.at + at->box;
    return (struct box){dims, numbers, numbers + dims};
}

static inline uint64_t layout_shard_bytes(const struct layout *layout, size_t shard) {
    return box_volume(layout_box(layout, shard)) *
           layout_element_size(layout, layout->shards.at[shard].leaf);
}

bool layout_same_shape(const struct layout *a, uint32_t a_leaf, const struct layout *b,
                       uint32_t b_leaf);
