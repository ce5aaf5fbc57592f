#include "common/plan/quantized.h"

#include <inttypes.h>

enum {
    DEFAULT_BLOCK = 128,
    GROUP_BYTES = 16, /* under one exponent, where the shape does not say */
};

enum {
    BLOCKS,
    GROUPED,
    PACKED
};

static const struct scheme schemes[] = {
    [BLOCKS] = {VIEW_SCALED, "", "_scale_inv", ""},
    [GROUPED] = {VIEW_MXFP4, "_blocks", "_scales", ""},
    [PACKED] = {VIEW_MXFP4, "weight_packed", "weight_scale", "weight"},
};

static uint32_t find_renamed(const struct catalogue *catalogue, struct span name, const char *old,
                             const char *new) {
    if (catalogue->kind != SOURCE_SAFETENSORS || !span_ends_with(name, old))
        return NO_INDEX;
    struct buffer other = {0};
    buffer_add(&other, name.data, name.size - strlen(old));
    buffer_print(&other, "%s", new);
    uint32_t leaf = other.failed ? NO_INDEX : catalogue_find_name(catalogue, buffer_span(&other));
    buffer_free(&other);
    return leaf;
}

const struct scheme *quantized_scheme(const struct catalogue *catalogue, uint32_t leaf,
                                      uint32_t *scale) {
    const struct leaf *stored = &catalogue->layout.leaves.at[leaf];
    struct span name = blobs_get(&catalogue->names, leaf);
    for (size_t i = 0; catalogue->kind == SOURCE_SAFETENSORS && i < COUNT_OF(schemes); i++) {
        const struct scheme *scheme = &schemes[i];
        bool fits = i == BLOCKS ? dtype_is_float(stored->type)
                                : stored->type == DTYPE_UINT8 && stored->dims >= 2;
        if (!fits || !span_ends_with(name, scheme->data))
            continue;
        *scale = find_renamed(catalogue, name, scheme->data, scheme->scale);
        /* Other formats use this name too, with scales of another dtype. */
        if (i == PACKED && *scale != NO_INDEX &&
            catalogue->layout.leaves.at[*scale].type != DTYPE_UINT8)
            return NULL;
        /* Without a scale, a float tensor is quantized only if it is an FP8 weight. */
        bool weight = dtype_get(stored->type)->size == 1 && span_ends_with(name, ".weight");
        return i != BLOCKS || *scale != NO_INDEX || weight ? scheme : NULL;
    }
    return NULL;
}

uint32_t quantized_find(const struct catalogue *catalogue, struct span name) {
    for (size_t i = GROUPED; i < COUNT_OF(schemes); i++) {
        uint32_t leaf = find_renamed(catalogue, name, schemes[i].scaled, schemes[i].data), scale;
        if (leaf != NO_INDEX && quantized_scheme(catalogue, leaf, &scale))
            return leaf;
    }
    return NO_INDEX;
}

unsigned quantized_shape(const struct catalogue *catalogue, const struct scheme *scheme,
                         uint32_t leaf, uint64_t *shape) {
    unsigned dims = catalogue->layout.leaves.at[leaf].dims;
    memcpy(shape, layout_shape(&catalogue->layout, leaf), dims * sizeof *shape);
    if (dims < 2)
        return dims;
    if (scheme == &schemes[GROUPED]) {
        dims--;
        shape[dims - 1] *= shape[dims];
    }
    if (scheme->kind == VIEW_MXFP4)
        shape[dims - 1] *= 2;
    return dims;
}

/* NULL unless the tensor is stored in one piece. */
static const struct place *place_of(const struct catalogue *catalogue, uint32_t leaf) {
    const uint32_t *start = &catalogue->index.starts[leaf];
    uint32_t shard = catalogue->index.shards[*start];
    bool whole = start[1] - start[0] == 1 && layout_shard_bytes(&catalogue->layout, shard) ==
                                                 layout_leaf_bytes(&catalogue->layout, leaf);
    return whole ? &catalogue->places.at[shard] : NULL;
}

static struct shown file_of(const struct catalogue *catalogue, uint32_t leaf) {
    uint32_t shard = catalogue->index.shards[catalogue->index.starts[leaf]];
    return show_text(span_of(catalogue->files.at[catalogue->places.at[shard].file].name));
}

/* Sets the view's blocks, and gives the shape that the scales must have. */
static unsigned lay_blocks(const struct catalogue *catalogue, const struct scheme *scheme,
                           const struct load_options *options, struct match *match,
                           uint64_t *grid) {
    struct view *view = &match->view;
    unsigned dims = quantized_shape(catalogue, scheme, match->leaf, grid);
    view->count = volume_of(grid, dims);
    view->rows = dims > 1 ? grid[dims - 2] : 1;
    view->columns = dims ? grid[dims - 1] : 1;
    if (scheme->kind == VIEW_MXFP4) {
        view->block_rows = 1;
        view->block_columns =
            2 * (scheme == &schemes[GROUPED] ? layout_shape(&catalogue->layout, match->leaf)[dims]
                                             : GROUP_BYTES);
    } else {
        const uint64_t *own = catalogue->scale_block;
        view->block_rows = options->scale_block ? options->scale_block
                           : *own               ? own[0]
                                                : DEFAULT_BLOCK;
        view->block_columns = options->scale_block ? options->scale_block
                              : *own               ? own[1]
                                                   : DEFAULT_BLOCK;
    }
    if (dims > 1)
        grid[dims - 2] = divide_up(view->rows, view->block_rows);
    if (dims && view->block_columns)
        grid[dims - 1] = divide_up(view->columns, view->block_columns);
    return dims;
}

int quantized_view(const struct catalogue *catalogue, const struct scheme *scheme,
                   const struct load_options *options, struct match *match, struct error *err) {
    const struct layout *layout = &catalogue->layout;
    struct span name = blobs_get(&catalogue->names, match->leaf);
    if (match->scale == NO_INDEX) {
        name.size -= strlen(scheme->data);
        return error_set(err, -ENOKEY,
                         "'%s' in %s is quantized, but its scale '%s%s' is missing; restore that, "
                         "or load the stored numbers with dequantize=False",
                         show_name(layout, match->leaf).text, file_of(catalogue, match->leaf).text,
                         show_text(name).text, scheme->scale);
    }
    const struct place *data = place_of(catalogue, match->leaf);
    const struct place *scales = place_of(catalogue, match->scale);
    if (!data || !scales)
        return error_set(err, -ENOTSUP,
                         "'%s' is quantized and stored in shards; `dcpctl export` joins them",
                         show_name(layout, match->leaf).text);

    struct view *view = &match->view;
    const struct leaf *scale = &layout->leaves.at[match->scale];
    uint64_t grid[MAX_DIMS];
    unsigned dims = lay_blocks(catalogue, scheme, options, match, grid);
    view->kind = scheme->kind;
    view->file = data->file;
    view->offset = data->offset;
    view->scale_type = scale->type;
    view->scale_file = scales->file;
    view->scale_offset = scales->offset;
    view->through = (uint8_t)options->through;

    bool fits = scale->dims == dims &&
                memcmp(layout_shape(layout, match->scale), grid, dims * sizeof *grid) == 0;
    if (scheme->kind == VIEW_MXFP4) {
        fits &= scale->type == DTYPE_UINT8 &&
                (!view->count || view->columns % view->block_columns == 0);
    } else if (scale->dims < 2 &&
               layout_leaf_bytes(layout, match->scale) ==
                   layout_element_size(layout, match->scale) &&
               !fits) {
        /* One scale for all of it. */
        view->rows = view->block_rows = 1;
        view->columns = view->block_columns = view->count;
        fits = dtype_is_float(scale->type);
    } else {
        fits &= dtype_is_float(scale->type);
    }
    if (fits)
        return 0;
    return error_set(err, -EINVAL,
                     "the scale '%s' in %s is %s, but blocks of %" PRIu64 " by %" PRIu64
                     " call for %s of shape %s%s",
                     show_name(layout, match->scale).text, file_of(catalogue, match->scale).text,
                     show_leaf(layout, match->scale).text, view->block_rows, view->block_columns,
                     scheme->kind == VIEW_MXFP4 ? "uint8" : "floats", show_numbers(grid, dims).text,
                     scheme->kind == VIEW_MXFP4 ? "" : "; give the right block_size");
}
