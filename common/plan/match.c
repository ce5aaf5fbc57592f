#include "common/plan/match.h"

#include "common/plan/quantized.h"
#include "common/source/torch_value.h"

static uint32_t find(const struct checkpoint_index *checkpoint_index, struct span path,
                     bool scaled) {
    uint32_t leaf = checkpoint_index_find(checkpoint_index, path);
    if (leaf != NO_INDEX || !scaled)
        return leaf;
    struct buffer name = {0}, unwrapped = {0};
    path_dotted(path, &name);
    name_unwrapped(buffer_span(&name), &unwrapped);
    leaf = scheme_find_packed(checkpoint_index, buffer_span(&unwrapped));
    buffer_free(&name);
    buffer_free(&unwrapped);
    return leaf;
}

/* Whether the caller loads the scale as a tensor of its own. The scale's wanted path is the
 * tensor's, with the end of the last key changed in the way that the stored names differ. */
static bool wants_scale(const struct checkpoint_index *checkpoint_index,
                        const struct layout *wanted, uint32_t leaf, uint32_t stored,
                        uint32_t scale) {
    if (scale == NO_INDEX)
        return false;
    if (intern_find(&wanted->paths, layout_path(&checkpoint_index->layout, scale)) != NO_INDEX)
        return true;
    struct span old = blobs_get(&checkpoint_index->names, stored);
    struct span new = blobs_get(&checkpoint_index->names, scale);
    while (old.size && new.size &&*old.data == *new.data) {
        old = span_from(old, 1);
        new = span_from(new, 1);
    }
    struct span path = layout_path(wanted, leaf), rest = path, above = path;
    struct key key = {0};
    for (size_t left = rest.size; path_next(&rest, &key); left = rest.size)
        above.size = path.size - left;
    if (key.kind != KEY_NAME || key.name.size < old.size ||
        !span_equal(span_from(key.name, key.name.size - old.size), old))
        return false;
    struct buffer name = {0}, other = {0};
    buffer_add(&name, key.name.data, key.name.size - old.size);
    buffer_add(&name, new.data, new.size);
    buffer_add(&other, above.data, above.size);
    path_append(&other, &(struct key){KEY_NAME, buffer_span(&name), 0});
    bool wanted_too = intern_find(&wanted->paths, buffer_span(&other)) != NO_INDEX;
    buffer_free(&name);
    buffer_free(&other);
    return wanted_too;
}

/* Returns NULL unless a load into `dtype` applies a scale. A load into the tensor's own 8-bit dtype
 * does not. */
static const struct scheme *scheme_for(const struct checkpoint_index *checkpoint_index,
                                       uint32_t leaf, unsigned dtype, uint32_t *scale) {
    if (!dtype_is_float(dtype) ||
        (dtype == checkpoint_index->layout.leaves.at[leaf].type && dtype_get(dtype)->size == 1))
        return NULL;
    return scheme_of(checkpoint_index, leaf, scale);
}

static int match_tensor(const struct checkpoint_index *checkpoint_index,
                        const struct layout *wanted, uint32_t leaf,
                        const struct load_options *options, struct match *match,
                        struct error *err) {
    const struct layout *stored = &checkpoint_index->layout;
    uint8_t from = stored->leaves.at[match->leaf].type, to = wanted->leaves.at[leaf].type;
    match->view = (struct view){.kind = from == to ? VIEW_NONE : VIEW_CAST, .from = from, .to = to};

    uint32_t scale;
    const struct scheme *scheme =
        options->as_stored ? NULL : scheme_for(checkpoint_index, match->leaf, to, &scale);
    if (scheme && !wants_scale(checkpoint_index, wanted, leaf, match->leaf, scale)) {
        uint64_t shape[MAX_DIMS];
        unsigned dims = quantized_shape(checkpoint_index, scheme, match->leaf, shape);
        match->scale = scale;
        if (dims == wanted->leaves.at[leaf].dims &&
            memcmp(shape, layout_shape(wanted, leaf), dims * sizeof *shape) == 0)
            return quantized_view(checkpoint_index, scheme, options, match, err);
        return error_set(err, -EINVAL,
                         "'%s' was saved quantized with the shape %s and cannot be loaded into %s",
                         show_name(wanted, leaf).text, show_numbers(shape, dims).text,
                         show_leaf(wanted, leaf).text);
    }
    if ((from == to || (dtype_is_float(from) && dtype_is_float(to))) &&
        layout_same_shape(wanted, leaf, stored, match->leaf))
        return 0;
    return error_set(err, -EINVAL, "'%s' was saved as %s and cannot be loaded into %s",
                     show_name(wanted, leaf).text, show_leaf(stored, match->leaf).text,
                     show_leaf(wanted, leaf).text);
}

int match_leaf(const struct checkpoint_index *checkpoint_index, const struct layout *wanted,
               uint32_t leaf, const struct load_options *options, struct match *match,
               struct error *err) {
    struct span path = layout_path(wanted, leaf);
    if (options->world_size && checkpoint_index->world_size &&
        options->world_size != checkpoint_index->world_size && path_is_rank_local(path))
        return error_set(err, -ERANGE,
                         "'%s' is rank-local and was saved by %u ranks, but the job has %u; leave "
                         "it out, or load with DCP_ALLOW_RESIZE",
                         show_path(path).text, checkpoint_index->world_size, options->world_size);

    bool scaled = !options->as_stored && dtype_is_float(wanted->leaves.at[leaf].type);
    *match = (struct match){.leaf = find(checkpoint_index, path, scaled), .scale = NO_INDEX};
    if (match->leaf == NO_INDEX && !options->allow_missing)
        return error_set(err, -ENOKEY,
                         "the checkpoint has no '%s'; `dcpctl inspect` lists its keys",
                         show_path(path).text);
    if (match->leaf == NO_INDEX)
        return 0;
    int r = torch_check_leaf(checkpoint_index, match->leaf, !layout_is_value(wanted, leaf), err);
    if (r < 0 ||
        (layout_is_value(wanted, leaf) && layout_is_value(&checkpoint_index->layout, match->leaf)))
        return r;
    return match_tensor(checkpoint_index, wanted, leaf, options, match, err);
}

static int compare_leaves(const void *left, const void *right) {
    return COMPARE(*(const uint32_t *)left, *(const uint32_t *)right);
}

/* Lists the leaves under `keys` in the order in which they were saved. A leaf may be listed
 * twice. */
static bool choose(const struct checkpoint_index *checkpoint_index, const struct blobs *keys,
                   bool scaled, vec_u32 *leaves) {
    bool ok = true;
    for (uint32_t leaf = 0; ok && !keys && leaf < checkpoint_index->layout.leaves.count; leaf++)
        ok = vec_push(leaves, leaf);
    for (size_t i = 0; ok && keys && i < blobs_count(keys); i++) {
        uint32_t packed =
            scaled ? scheme_find_packed(checkpoint_index, blobs_get(keys, i)) : NO_INDEX;
        ok = checkpoint_index_select(checkpoint_index, blobs_get(keys, i), leaves) &&
             (packed == NO_INDEX || vec_push(leaves, packed));
    }
    if (keys && leaves->count)
        qsort(leaves->at, leaves->count, sizeof *leaves->at, compare_leaves);
    return ok;
}

static int offer_scaled(const struct checkpoint_index *checkpoint_index,
                        const struct scheme *scheme, uint32_t leaf, unsigned dtype,
                        struct layout *offer, struct error *err) {
    uint64_t shape[MAX_DIMS];
    unsigned dims = quantized_shape(checkpoint_index, scheme, leaf, shape);
    struct span stored = blobs_get(&checkpoint_index->names, leaf);
    struct buffer name = {0}, path = {0};
    buffer_add(&name, stored.data, stored.size - strlen(scheme->data));
    buffer_print(&name, "%s", scheme->scaled);
    struct span own = layout_path(&checkpoint_index->layout, leaf);
    if (span_equal(buffer_span(&name), stored) ||
        checkpoint_index_find_name(checkpoint_index, buffer_span(&name)) != NO_INDEX)
        buffer_add(&path, own.data, own.size);
    else
        path_append(&path, &(struct key){KEY_NAME, buffer_span(&name), 0});
    uint32_t added;
    int r = name.failed || path.failed
                ? error_memory(err)
                : layout_add_leaf(offer, buffer_span(&path), dtype, dims, shape, &added, err);
    buffer_free(&name);
    buffer_free(&path);
    return r;
}

enum role {
    ROLE_PLAIN,
    ROLE_SCALE_APPLIED,
    ROLE_SCALE_KEPT,
};

int match_offer(const struct checkpoint_index *checkpoint_index, const struct blobs *keys,
                unsigned dtype, struct layout *offer, vec_u32 *leaves, struct error *err) {
    const struct layout *stored = &checkpoint_index->layout;
    if (dtype && !dtype_is_float(dtype))
        return error_set(err, -EINVAL, "tensors cannot be cast to %s; give a floating-point dtype",
                         dtype_get(dtype) ? dtype_get(dtype)->name : "that");
    vec_u32 chosen = {0};
    uint8_t *roles = new_array(stored->leaves.count, sizeof *roles);
    int r = roles && choose(checkpoint_index, keys, dtype, &chosen) ? 0 : error_memory(err);
    uint32_t scale, added;
    for (size_t i = 0; r == 0 && dtype && i < chosen.count; i++)
        if (scheme_of(checkpoint_index, chosen.at[i], &scale) && scale != NO_INDEX)
            roles[scale] = scheme_for(checkpoint_index, chosen.at[i], dtype, &scale)
                               ? ROLE_SCALE_APPLIED
                               : ROLE_SCALE_KEPT;

    for (size_t i = 0; r >= 0 && i < chosen.count; i++) {
        uint32_t leaf = chosen.at[i];
        if (roles[leaf] == ROLE_SCALE_APPLIED)
            continue;
        const struct scheme *scheme = scheme_for(checkpoint_index, leaf, dtype, &scale);
        if (scheme && scale != NO_INDEX)
            r = offer_scaled(checkpoint_index, scheme, leaf, dtype, offer, err);
        else if ((r = layout_copy_leaf(offer, stored, leaf, &added, err)) > 0 && dtype &&
                 roles[leaf] == ROLE_PLAIN && dtype_is_float(stored->leaves.at[leaf].type))
            offer->leaves.at[added].type = (uint8_t)dtype;
        if (r > 0 && !vec_push(leaves, leaf))
            r = error_memory(err);
    }
    vec_free(&chosen);
    free(roles);
    return MIN(r, 0);
}
