#include "common/tensor/layout.h"

#include <stdio.h>

/* Far above any real tensor, and low enough that sums of offsets and sizes cannot overflow. */
#define MAX_TENSOR_BYTES ((uint64_t)1 << 52)

static int check_leaf(struct span path, unsigned type, unsigned dims, const uint64_t *shape,
                      struct error *err) {
    int r = path_check(path, err);
    if (r < 0)
        return r;
    if ((type == LEAF_VALUE || type == LEAF_EMPTY_MAPPING) && dims == 0)
        return 0;
    const struct dtype *dtype = dtype_get(type);
    if (!dtype)
        return error_set(err, -EINVAL, "'%s' has the unknown dtype %u; a newer dcpd may know it",
                         show_path(path).text, type);
    if (dims > MAX_DIMS)
        return error_set(err, -EINVAL, "'%s' has %u dimensions, over the limit of %d",
                         show_path(path).text, dims, MAX_DIMS);
    uint64_t bytes = dtype->size;
    for (unsigned d = 0; d < dims; d++)
        if (__builtin_mul_overflow(bytes, MAX(shape[d], 1), &bytes) || bytes > MAX_TENSOR_BYTES)
            return error_set(err, -EINVAL, "'%s' has the shape %s, over the limit of %s",
                             show_path(path).text, show_numbers(shape, dims).text,
                             show_size(MAX_TENSOR_BYTES).text);
    return 0;
}

static int insert_leaf(struct layout *layout, struct span path, unsigned type, unsigned dims,
                       const uint64_t *shape, uint32_t *leaf, struct error *err) {
    if (layout_check_count(layout->leaves.count + 1, err) < 0)
        return error_code(err);
    if (!vec_reserve(&layout->leaves, 1) || !vec_reserve(&layout->shapes, dims))
        return error_memory(err);
    int added = intern_add(&layout->paths, path, leaf);
    if (added <= 0)
        return added < 0 ? error_memory(err) : 0;
    layout->leaves.at[layout->leaves.count++] =
        (struct leaf){(uint8_t)type, (uint8_t)dims, false, (uint32_t)layout->shapes.count};
    for (unsigned d = 0; d < dims; d++)
        layout->shapes.at[layout->shapes.count++] = shape[d];
    return 1;
}

int layout_check_count(size_t leaves, struct error *err) {
    if (leaves <= MAX_LEAVES)
        return 0;
    return error_set(
        err, -E2BIG,
        "a state has more than %d tensors and values; save it in parts, or stack small tensors",
        MAX_LEAVES);
}

int layout_add_leaf(struct layout *layout, struct span path, unsigned type, unsigned dims,
                    const uint64_t *shape, uint32_t *leaf, struct error *err) {
    int r = check_leaf(path, type, dims, shape, err);
    return r < 0 ? r : insert_leaf(layout, path, type, dims, shape, leaf, err);
}

int layout_copy_leaf(struct layout *layout, const struct layout *from, uint32_t from_leaf,
                     uint32_t *leaf, struct error *err) {
    const struct leaf *at = &from->leaves.at[from_leaf];
    int r = insert_leaf(layout, layout_path(from, from_leaf), at->type, at->dims,
                        layout_shape(from, from_leaf), leaf, err);
    if (r >= 0)
        layout->leaves.at[*leaf].frozen |= at->frozen;
    return r;
}

static int reserve_shards(struct layout *layout, size_t shards, size_t numbers, struct error *err) {
    if (layout->shards.count + shards > MAX_SHARDS)
        return error_set(err, -E2BIG, "a state has more than %d shards", MAX_SHARDS);
    if (!vec_reserve(&layout->shards, shards) || !vec_reserve(&layout->boxes, numbers))
        return error_memory(err);
    return 0;
}

int layout_add_shard(struct layout *layout, uint32_t leaf, uint32_t rank, const uint64_t *offset,
                     const uint64_t *extent, struct error *err) {
    if (leaf >= layout->leaves.count || rank >= MAX_RANKS)
        return error_set(err, -EINVAL, "a shard names a tensor or rank that does not exist");
    unsigned dims = layout->leaves.at[leaf].dims;
    const uint64_t *shape = layout_shape(layout, leaf);
    bool empty = false, inside = true;
    for (unsigned d = 0; d < dims; d++) {
        empty |= extent[d] == 0;
        inside &= extent[d] <= shape[d] && offset[d] <= shape[d] - extent[d];
    }
    if (!empty && !inside)
        return error_set(err, -EINVAL,
                         "a shard of '%s' at %s with extent %s lies outside its shape %s",
                         show_name(layout, leaf).text, show_numbers(offset, dims).text,
                         show_numbers(extent, dims).text, show_numbers(shape, dims).text);
    int r = reserve_shards(layout, 1, 2 * (size_t)dims, err);
    if (r < 0)
        return r;

    /* Frameworks put an empty shard anywhere, even past the end, so it is moved inside. */
    uint64_t *numbers = layout->boxes.at + layout->boxes.count, hash = 0;
    for (unsigned d = 0; d < dims; d++) {
        numbers[d] = empty ? 0 : offset[d];
        numbers[dims + d] = MIN(extent[d], shape[d]);
        hash = ((hash ^ numbers[d]) * 31 + numbers[dims + d]) * 0x9e3779b97f4a7c15;
    }
    size_t count = 2 * (size_t)dims, *box = &layout->recent[hash / (UINT64_MAX / RECENT_BOXES + 1)];
    bool same = *box + count <= layout->boxes.count;
    for (size_t i = 0; same && i < count; i++)
        same = layout->boxes.at[*box + i] == numbers[i];
    if (!same) {
        *box = layout->boxes.count;
        layout->boxes.count += count;
    }
    layout->shards.at[layout->shards.count++] = (struct shard){leaf, rank, *box};
    return 0;
}

bool layout_same_shape(const struct layout *a, uint32_t a_leaf, const struct layout *b,
                       uint32_t b_leaf) {
    unsigned dims = a->leaves.at[a_leaf].dims;
    return dims == b->leaves.at[b_leaf].dims &&
           memcmp(layout_shape(a, a_leaf), layout_shape(b, b_leaf), dims * sizeof(uint64_t)) == 0;
}

struct shown show_leaf(const struct layout *layout, uint32_t leaf) {
    const struct leaf *at = &layout->leaves.at[leaf];
    struct shown shown = {"a value"};
    if (!layout_is_value(layout, leaf))
        snprintf(shown.text, sizeof shown.text, "a tensor of %s with shape %.200s",
                 dtype_get(at->type)->name,
                 show_numbers(layout_shape(layout, leaf), at->dims).text);
    return shown;
}

static struct shown show_holder(const struct layout *layout, uint32_t leaf, uint32_t rank) {
    for (size_t i = 0; i < layout->shards.count && rank == NO_INDEX; i++)
        if (layout->shards.at[i].leaf == leaf)
            rank = layout->shards.at[i].rank;
    struct shown shown = {"a rank that holds none of it"};
    if (rank != NO_INDEX)
        snprintf(shown.text, sizeof shown.text, "rank %u", rank);
    return shown;
}

static int merge_leaf(struct layout *layout, const struct layout *from, uint32_t from_leaf,
                      uint32_t rank, uint32_t *leaf, struct error *err) {
    int r = layout_copy_leaf(layout, from, from_leaf, leaf, err);
    if (r != 0)
        return r;
    struct leaf *ours = &layout->leaves.at[*leaf];
    const struct leaf *theirs = &from->leaves.at[from_leaf];
    if (ours->type == theirs->type && layout_same_shape(layout, *leaf, from, from_leaf))
        return 0;
    if (layout_is_value(layout, *leaf) && layout_is_value(from, from_leaf)) {
        ours->type = LEAF_VALUE;
        return 0;
    }
    return error_set(err, -EINVAL,
                     "'%s' is %s on %s but %s on %s; ranks must agree on it, or give it a key of "
                     "their own",
                     show_name(layout, *leaf).text, show_leaf(layout, *leaf).text,
                     show_holder(layout, *leaf, NO_INDEX).text, show_leaf(from, from_leaf).text,
                     show_holder(from, from_leaf, rank).text);
}

int layout_merge(struct layout *layout, const struct layout *from, uint32_t rank,
                 struct error *err) {
    uint32_t *leaves = new_array(from->leaves.count, sizeof *leaves);
    if (!leaves)
        return error_memory(err);
    int r = reserve_shards(layout, from->shards.count, from->boxes.count, err);
    for (uint32_t i = 0; r >= 0 && i < from->leaves.count; i++)
        r = merge_leaf(layout, from, i, rank, &leaves[i], err);
    for (size_t i = 0; r >= 0 && i < from->shards.count; i++) {
        const struct shard *shard = &from->shards.at[i];
        layout->shards.at[layout->shards.count++] =
            (struct shard){leaves[shard->leaf], rank == NO_INDEX ? shard->rank : rank,
                           layout->boxes.count + shard->box};
    }
    if (r >= 0 && !vec_append(&layout->boxes, from->boxes.at, from->boxes.count))
        r = error_memory(err);
    free(leaves);
    return MIN(r, 0);
}

void layout_free(struct layout *layout) {
    intern_free(&layout->paths);
    vec_free(&layout->leaves);
    vec_free(&layout->shapes);
    vec_free(&layout->shards);
    vec_free(&layout->boxes);
}

bool leaf_index_build(struct leaf_index *index, const struct layout *layout) {
    uint32_t *starts = index->starts = new_array(layout->leaves.count + 2, sizeof *starts);
    index->shards = new_array(layout->shards.count, sizeof *index->shards);
    if (!starts || !index->shards)
        return false;
    /* This is a counting sort. The starts are first stored one position too high, and filling in
     * the shards advances each to its final value. */
    for (size_t i = 0; i < layout->shards.count; i++)
        starts[layout->shards.at[i].leaf + 2]++;
    for (size_t leaf = 0; leaf < layout->leaves.count; leaf++)
        starts[leaf + 2] += starts[leaf + 1];
    for (size_t i = 0; i < layout->shards.count; i++)
        index->shards[starts[layout->shards.at[i].leaf + 1]++] = (uint32_t)i;
    return true;
}

void leaf_index_free(struct leaf_index *index) {
    free(index->starts);
    free(index->shards);
    *index = (struct leaf_index){0};
}
