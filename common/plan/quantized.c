#include "common/plan/quantized.h"

#include <inttypes.h>

#define AS_STORED "load the stored numbers with dequantize=False"

enum {
    DEFAULT_BLOCK = 128,
    GROUP_BYTES = 16, /* bytes under one exponent, where the shape does not say */
};

static bool is_mxfp4(const struct scheme *scheme) {
    return scheme->kind == SCHEME_GROUPED || scheme->kind == SCHEME_PACKED;
}

unsigned quantized_shape(const struct checkpoint_index *checkpoint_index,
                         const struct scheme *scheme, uint32_t leaf, uint64_t *shape) {
    unsigned dims = checkpoint_index->layout.leaves.at[leaf].dims;
    memcpy(shape, layout_shape(&checkpoint_index->layout, leaf), dims * sizeof *shape);
    if (dims < 2)
        return dims;
    if (scheme->kind == SCHEME_GROUPED) {
        dims--;
        shape[dims - 1] *= shape[dims];
    }
    if (is_mxfp4(scheme))
        shape[dims - 1] *= 2;
    return dims;
}

/* Returns NULL unless the tensor is stored in one piece. */
static const struct place *place_of(const struct checkpoint_index *checkpoint_index,
                                    uint32_t leaf) {
    const uint32_t *start = &checkpoint_index->index.starts[leaf];
    bool whole =
        start[1] - start[0] == 1 &&
        layout_shard_bytes(&checkpoint_index->layout, checkpoint_index->index.shards[*start]) ==
            layout_leaf_bytes(&checkpoint_index->layout, leaf);
    return whole ? &checkpoint_index->places.at[checkpoint_index->index.shards[*start]] : NULL;
}

static struct shown file_of(const struct checkpoint_index *checkpoint_index, uint32_t leaf) {
    const uint32_t *start = &checkpoint_index->index.starts[leaf];
    if (start[0] == start[1])
        return show_text(span_of("the checkpoint"));
    uint32_t file = checkpoint_index->places.at[checkpoint_index->index.shards[*start]].file;
    return show_text(span_of(checkpoint_index->files.at[file].name));
}

/* Sets the view's block size, and fills `grid` with the shape of a scale tensor that has one scale
 * for each block. Returns the number of dimensions. */
static unsigned lay_blocks(const struct checkpoint_index *checkpoint_index,
                           const struct scheme *scheme, const struct load_options *options,
                           struct match *match, uint64_t *grid) {
    struct view *view = &match->view;
    unsigned dims = quantized_shape(checkpoint_index, scheme, match->leaf, grid);
    view->count = volume_of(grid, dims);
    view->rows = dims > 1 ? grid[dims - 2] : 1;
    view->columns = dims ? grid[dims - 1] : 1;
    if (is_mxfp4(scheme)) {
        view->block_rows = 1;
        view->block_columns = 2 * (scheme->kind == SCHEME_GROUPED
                                       ? layout_shape(&checkpoint_index->layout, match->leaf)[dims]
                                       : GROUP_BYTES);
    } else {
        const uint64_t *own = checkpoint_index->scale_block;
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

/* Along one dimension there may also be a single scale, or one for each element. */
static bool fit_dimension(uint64_t size, uint64_t scales, uint64_t *block) {
    if (scales == 1 || scales == size)
        *block = scales == 1 ? size : 1;
    return divide_up(size, *block) == scales;
}

static bool fit_last_dimensions(const struct layout *layout, struct match *match) {
    const uint64_t *shape = layout_shape(layout, match->leaf);
    const uint64_t *scales = layout_shape(layout, match->scale);
    unsigned dims = layout->leaves.at[match->leaf].dims;
    struct view view = match->view;
    bool fits = dims > 1 && layout->leaves.at[match->scale].dims == dims &&
                memcmp(shape, scales, (dims - 2) * sizeof *shape) == 0 &&
                fit_dimension(view.rows, scales[dims - 2], &view.block_rows) &&
                fit_dimension(view.columns, scales[dims - 1], &view.block_columns);
    if (fits)
        match->view = view;
    return fits;
}

/* Tries one scale for each index of the first dimensions: one for the tensor, for each expert, or
 * for each row. */
static bool fit_first_dimensions(const struct checkpoint_index *checkpoint_index,
                                 struct match *match) {
    const struct layout *layout = &checkpoint_index->layout;
    const uint64_t *shape = layout_shape(layout, match->leaf);
    const uint64_t *scales = layout_shape(layout, match->scale);
    unsigned dims = layout->leaves.at[match->leaf].dims;
    unsigned scale_dims = layout->leaves.at[match->scale].dims, first = scale_dims;
    while (first && scales[first - 1] == 1)
        first--;
    if (first > dims || (first && memcmp(shape, scales, first * sizeof *shape) != 0))
        return false;
    /* The scales could also belong to the columns. That is refused as ambiguous, except for a
     * layer's weight, whose scales are by rows. */
    if (first && first == scale_dims && first < dims && scales[first - 1] == shape[dims - 1] &&
        (dims > 2 || !span_ends_with(blobs_get(&checkpoint_index->names, match->leaf), "weight")))
        return false;
    struct view *view = &match->view;
    view->rows = view->block_rows = 1;
    view->columns = view->block_columns = view->count / volume_of(scales, scale_dims);
    return true;
}

static int refuse(const struct checkpoint_index *checkpoint_index, const struct scheme *scheme,
                  const struct match *match, struct error *err) {
    const struct layout *layout = &checkpoint_index->layout;
    struct span name = blobs_get(&checkpoint_index->names, match->leaf);
    name.size -= strlen(scheme->data);
    if (match->scale == NO_INDEX)
        return error_set(err, -ENODATA,
                         "'%s' in %s is quantized, but its scale '%s%s' is missing, or has a name "
                         "that dcpd does not know; restore that, or " AS_STORED,
                         show_name(layout, match->leaf).text,
                         file_of(checkpoint_index, match->leaf).text, show_text(name).text,
                         scheme->scale);
    return error_set(err, -ENOTSUP,
                     "'%s' in %s is quantized, and dcpd does not know how '%s' applies to it; "
                     "load it into its own dtype, or " AS_STORED,
                     show_name(layout, match->leaf).text,
                     file_of(checkpoint_index, match->leaf).text,
                     show_name(layout, match->scale).text);
}

int quantized_view(const struct checkpoint_index *checkpoint_index, const struct scheme *scheme,
                   const struct load_options *options, struct match *match, struct error *err) {
    const struct layout *layout = &checkpoint_index->layout;
    if (match->scale == NO_INDEX || scheme->kind == SCHEME_UNKNOWN)
        return refuse(checkpoint_index, scheme, match, err);
    if (!layout_leaf_bytes(layout, match->leaf))
        return 0;
    const struct place *data = place_of(checkpoint_index, match->leaf);
    const struct place *scales = place_of(checkpoint_index, match->scale);
    if (!data || !scales)
        return error_set(err, -ENOTSUP,
                         "'%s' is quantized and stored in shards; `dcpctl export` without a dtype "
                         "joins them, and that result can be scaled",
                         show_name(layout, match->leaf).text);

    struct view *view = &match->view;
    const struct leaf *scale = &layout->leaves.at[match->scale];
    uint64_t grid[MAX_DIMS];
    unsigned dims = lay_blocks(checkpoint_index, scheme, options, match, grid);
    view->kind = is_mxfp4(scheme) ? VIEW_MXFP4 : VIEW_SCALED;
    view->file = data->file;
    view->offset = data->offset;
    view->scale_type = scale->type;
    view->scale_file = scales->file;
    view->scale_offset = scales->offset;
    view->through = (uint8_t)options->through;

    bool fits = scale->dims == dims &&
                memcmp(layout_shape(layout, match->scale), grid, dims * sizeof *grid) == 0;
    if (is_mxfp4(scheme))
        fits &= scale->type == DTYPE_UINT8 && view->columns % view->block_columns == 0;
    else
        fits = dtype_is_float(scale->type) && (fits || fit_last_dimensions(layout, match) ||
                                               fit_first_dimensions(checkpoint_index, match));
    if (fits)
        return 0;
    return error_set(err, -EINVAL,
                     "the scale '%s' in %s is %s, but blocks of %" PRIu64 " by %" PRIu64
                     " call for %s of shape %s; %s" AS_STORED,
                     show_name(layout, match->scale).text,
                     file_of(checkpoint_index, match->scale).text,
                     show_leaf(layout, match->scale).text, view->block_rows, view->block_columns,
                     is_mxfp4(scheme) ? "uint8" : "floats", show_numbers(grid, dims).text,
                     is_mxfp4(scheme) ? "" : "give the right block_size, or ");
}
