#include "daemon/core/coordinator/differing.h"

struct first_digest {
    uint32_t digest;
    bool seen, differs;
};

bool digests_begin(struct digest_comparison *comparison, size_t leaf_count) {
    comparison->leaf_count = leaf_count;
    return (comparison->firsts = new_array(leaf_count, sizeof *comparison->firsts));
}

void digests_compare(struct digest_comparison *comparison, const Pb__Joined *joined,
                     const vec_u32 *job_leaves) {
    for (size_t i = 0; i < joined->n_digests; i++) {
        uint32_t leaf = (uint32_t)(joined->digests[i] >> 32), digest = (uint32_t)joined->digests[i];
        if (leaf >= job_leaves->count)
            continue;
        struct first_digest *first = &comparison->firsts[job_leaves->at[leaf]];
        if (first->seen)
            first->differs |= first->digest != digest;
        else
            *first = (struct first_digest){digest, true, false};
    }
}

bool digests_end(struct digest_comparison *comparison, vec_u32 *differing) {
    bool ok = true;
    for (uint32_t leaf = 0; ok && leaf < comparison->leaf_count; leaf++)
        ok = !comparison->firsts[leaf].differs || vec_push(differing, leaf);
    free(comparison->firsts);
    return ok;
}

/* The leaf's path, below the rank in a section of the notes. */
static struct span noted_path(const struct layout *layout, uint32_t leaf, const char *section,
                              uint32_t rank, struct buffer *path) {
    struct span own = layout_path(layout, leaf);
    buffer_truncate(path, 0);
    path_append(path, &(struct key){KEY_NAME, span_of(NOTES_KEY), 0});
    path_append(path, &(struct key){KEY_NAME, span_of(section), 0});
    path_append(path, &(struct key){KEY_RANK, {0}, rank});
    buffer_add(path, own.data, own.size);
    return buffer_span(path);
}

static bool holds_content(const struct layout *layout, uint32_t shard) {
    return layout_is_value(layout, layout->shards.at[shard].leaf) ||
           layout_shard_bytes(layout, shard);
}

static int separate_leaf(struct layout *layout, const struct leaf_index *index, uint32_t leaf,
                         struct buffer *path, struct error *err) {
    uint32_t lowest = NO_INDEX, added;
    for (uint32_t i = index->starts[leaf]; i < index->starts[leaf + 1]; i++)
        if (holds_content(layout, index->shards[i]))
            lowest = MIN(lowest, layout->shards.at[index->shards[i]].rank);

    /* Adding a leaf may move the layout's own copy of the shape. */
    struct leaf kind = layout->leaves.at[leaf];
    uint64_t shape[MAX_DIMS];
    for (unsigned d = 0; d < kind.dims; d++)
        shape[d] = layout_shape(layout, leaf)[d];

    struct span mark = noted_path(layout, leaf, "differing", lowest, path);
    int r = path->failed ? error_memory(err)
                         : layout_add_leaf(layout, mark, dtype_by_name("uint8"), 1, (uint64_t[]){0},
                                           &added, err);
    for (uint32_t i = index->starts[leaf]; r > 0 && i < index->starts[leaf + 1]; i++) {
        struct shard *shard = &layout->shards.at[index->shards[i]];
        if (shard->rank == lowest || !holds_content(layout, index->shards[i]))
            continue;
        struct span own = noted_path(layout, leaf, "ranks", shard->rank, path);
        r = path->failed ? error_memory(err)
                         : layout_add_leaf(layout, own, kind.type, kind.dims, shape, &added, err);
        if (r > 0)
            shard->leaf = added;
    }
    if (r == 0)
        return error_set(err, -EINVAL,
                         "'%s' differs between ranks, and '%s' is taken; mark it as rank-local",
                         show_name(layout, leaf).text, show_path(buffer_span(path)).text);
    return MIN(r, 0);
}

int differing_separate(struct layout *layout, const vec_u32 *differing, struct error *err) {
    if (!differing->count)
        return 0;
    struct leaf_index index = {0};
    struct buffer path = {0};
    int r = leaf_index_build(&index, layout) ? 0 : error_memory(err);
    for (size_t i = 0; r == 0 && i < differing->count; i++)
        r = separate_leaf(layout, &index, differing->at[i], &path, err);
    leaf_index_free(&index);
    buffer_free(&path);
    return r;
}
