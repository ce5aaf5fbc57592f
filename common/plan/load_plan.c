#include "common/plan/load_plan.h"
#include "common/tensor/tiling.h"

/* The bytes of a file that a piece spans. */
struct needed_range {
    uint32_t file;
    uint64_t begin, end;
    struct rank_load *rank; /* NULL for a direct copy */
    size_t piece;
};

typedef VEC(struct needed_range) vec_ranges;

struct planner {
    struct load_plan *plan;
    const struct checkpoint_index *checkpoint_index;
    struct store *store;
    vec_ranges ranges, direct_ranges;
    struct intern views;
    vec_tiles tiles;
};

/* The part of a stored shard that a wanted shard needs. */
struct overlap {
    struct rank_load *rank;
    uint32_t shard, file;
    unsigned dims, element_size;
    bool whole; /* both shards are the same box */
    uint64_t start[MAX_DIMS], extent[MAX_DIMS], stride[MAX_DIMS];
    uint8_t order[MAX_DIMS]; /* the dimensions in their stored order, from the outermost */
};

static uint64_t reach_from(const struct overlap *overlap, unsigned level) {
    uint64_t last = 0;
    for (; level < overlap->dims; level++)
        last +=
            (overlap->extent[overlap->order[level]] - 1) * overlap->stride[overlap->order[level]];
    return (last + 1) * overlap->element_size;
}

static struct direct_copy *direct_copy_from(struct rank_load *rank, uint32_t staging_id) {
    for (size_t i = 0; i < rank->direct_copies.count; i++)
        if (rank->direct_copies.at[i].staging_id == staging_id)
            return &rank->direct_copies.at[i];
    return vec_push(&rank->direct_copies, (struct direct_copy){.staging_id = staging_id})
               ? vec_last(&rank->direct_copies)
               : NULL;
}

static bool add_piece(struct planner *planner, const struct overlap *overlap, uint64_t offset) {
    struct rank_load *rank = overlap->rank;
    struct file_location location =
        rank->locations && overlap->file < planner->checkpoint_index->files.count
            ? rank->locations[overlap->file]
            : (struct file_location){NO_INDEX, 0};
    struct direct_copy *direct_copy =
        location.staging_id == NO_INDEX ? NULL : direct_copy_from(rank, location.staging_id);
    vec_u64 *words = direct_copy ? &direct_copy->pieces : &rank->pieces;
    unsigned dims = overlap->whole ? 0 : overlap->dims;
    struct needed_range needed_range = {overlap->file, offset, offset + reach_from(overlap, 0),
                                        direct_copy ? NULL : rank, words->count};
    vec_ranges *ranges = direct_copy ? &planner->direct_ranges : &planner->ranges;
    if (!vec_push(ranges, needed_range) ||
        !vec_reserve(words, PIECE_HEAD_WORDS + (size_t)dims * PIECE_AXIS_WORDS))
        return false;
    words->at[words->count++] = overlap->shard;
    words->at[words->count++] =
        location.offset + offset; /* lay_out_stream() later makes this a stream offset */
    words->at[words->count++] = dims;
    for (unsigned d = 0; d < dims; d++) {
        words->at[words->count++] = overlap->start[d];
        words->at[words->count++] = overlap->extent[d];
        words->at[words->count++] = overlap->stride[d];
    }
    return true;
}

/* All bytes from a piece's first to its last are read, so an overlap is split into pieces wherever
 * it skips a block or more. */
static bool add_pieces(struct planner *planner, struct overlap *overlap, unsigned level,
                       uint64_t offset) {
    while (level < overlap->dims && overlap->extent[overlap->order[level]] == 1)
        level++;
    if (level == overlap->dims)
        return add_piece(planner, overlap, offset);
    unsigned d = overlap->order[level];
    uint64_t step = overlap->stride[d] * overlap->element_size;
    if (step - reach_from(overlap, level + 1) < planner->checkpoint_index->block_size)
        return add_piece(planner, overlap, offset);

    uint64_t start = overlap->start[d], extent = overlap->extent[d];
    bool ok = true;
    overlap->extent[d] = 1;
    for (uint64_t i = 0; ok && i < extent; i++) {
        overlap->start[d] = start + i;
        ok = add_pieces(planner, overlap, level + 1, offset + i * step);
    }
    overlap->start[d] = start;
    overlap->extent[d] = extent;
    return ok;
}

/* Ranks that convert in the same way share a view, and so its blocks. */
static bool add_view(struct planner *planner, const struct view *view, uint32_t *file) {
    int added =
        intern_add(&planner->views, (struct span){(const uint8_t *)view, sizeof *view}, file);
    if (added < 0 || (added && !vec_push(&planner->plan->views, *view)))
        return false;
    *file += (uint32_t)planner->checkpoint_index->files.count;
    return true;
}

/* Changes a place in a stored file to the matching place in a view that casts the file. */
static bool cast_place(struct planner *planner, struct view view, struct place *place) {
    uint64_t size = dtype_get(view.from)->size;
    view.file = place->file;
    view.offset = place->offset % size;
    view.count = (planner->checkpoint_index->files.at[place->file].size - view.offset) / size;
    place->offset = place->offset / size * dtype_get(view.to)->size;
    return add_view(planner, &view, &place->file);
}

/* The caller has set the overlap's strides, and its start and extent within the tensor. */
static bool add_overlap(struct planner *planner, struct overlap *overlap, struct box wanted,
                        struct box stored, struct place place) {
    uint64_t skipped = 0;
    for (unsigned d = 0; d < overlap->dims; d++) {
        skipped += (overlap->start[d] - stored.offset[d]) * overlap->stride[d];
        overlap->start[d] -= wanted.offset[d];
    }
    order_by_stride(overlap->stride, overlap->dims, overlap->order);
    overlap->whole = !planner->checkpoint_index->locate && box_compare(wanted, stored) == 0;
    overlap->file = place.file;
    return add_pieces(planner, overlap, 0, place.offset + skipped * overlap->element_size);
}

/* Finds a tensor that is stored in one shard. A scaled view needs the elements of its tensor, and
 * those of the scales, in row-major order. */
static int locate_whole(const struct planner *planner, uint32_t leaf, uint64_t *offset,
                        struct error *err) {
    const struct checkpoint_index *checkpoint_index = planner->checkpoint_index;
    uint32_t shard = checkpoint_index->index.shards[checkpoint_index->index.starts[leaf]];
    struct box box = layout_box(&checkpoint_index->layout, shard);
    uint64_t strides[MAX_DIMS], dense[MAX_DIMS];
    strides_of(box.extent, box.dims, dense);
    int r = checkpoint_index->locate(checkpoint_index, planner->store, shard, offset, strides, err);
    for (unsigned d = 0; r == 0 && d < box.dims; d++)
        if (box.extent[d] > 1 && strides[d] != dense[d])
            r = error_set(err, -ENOTSUP,
                          "'%s' is quantized and not contiguous; `dcpctl export` without a dtype "
                          "makes it so, and that result can be scaled",
                          show_name(&checkpoint_index->layout, leaf).text);
    return r;
}

static int locate_view(const struct planner *planner, struct match *match, struct error *err) {
    if (!planner->checkpoint_index->locate || match->scale == NO_INDEX || !match->view.count)
        return 0;
    int r = locate_whole(planner, match->leaf, &match->view.offset, err);
    return r < 0 ? r : locate_whole(planner, match->scale, &match->view.scale_offset, err);
}

static int plan_shard(struct planner *planner, struct rank_load *rank, uint32_t shard,
                      const struct match *match, struct error *err) {
    static const uint64_t origin[MAX_DIMS];
    const struct checkpoint_index *checkpoint_index = planner->checkpoint_index;
    struct box wanted = layout_box(rank->wanted, shard);
    struct overlap overlap;
    overlap.rank = rank;
    overlap.shard = shard;
    overlap.dims = wanted.dims;
    overlap.element_size = dtype_get(match->view.to)->size;

    if (match->scale != NO_INDEX) {
        struct box whole = {wanted.dims, origin,
                            layout_shape(rank->wanted, rank->wanted->shards.at[shard].leaf)};
        struct place place = {0};
        strides_of(whole.extent, whole.dims, overlap.stride);
        bool ok = !box_intersect(wanted, whole, overlap.start, overlap.extent) ||
                  (add_view(planner, &match->view, &place.file) &&
                   add_overlap(planner, &overlap, wanted, whole, place));
        return ok ? 0 : error_memory(err);
    }
    const uint32_t *starts = &checkpoint_index->index.starts[match->leaf];
    for (uint32_t i = starts[0]; i < starts[1]; i++) {
        uint32_t source = checkpoint_index->index.shards[i];
        struct box stored = layout_box(&checkpoint_index->layout, source);
        if (!box_intersect(wanted, stored, overlap.start, overlap.extent))
            continue;
        struct place place = checkpoint_index->places.at[source];
        strides_of(stored.extent, stored.dims, overlap.stride);
        if (checkpoint_index->locate &&
            checkpoint_index->locate(checkpoint_index, planner->store, source, &place.offset,
                                     overlap.stride, err) < 0)
            return error_code(err);
        if ((match->view.kind == VIEW_CAST && !cast_place(planner, match->view, &place)) ||
            !add_overlap(planner, &overlap, wanted, stored, place))
            return error_memory(err);
    }
    return 0;
}

/* Marks a leaf as used. A foreign checkpoint's tiling is checked only here, so that a gap in one
 * tensor does not keep the others from loading. */
static int use_leaf(struct planner *planner, uint32_t leaf, struct error *err) {
    const struct checkpoint_index *checkpoint_index = planner->checkpoint_index;
    if (leaf == NO_INDEX || load_plan_uses(buffer_span(&planner->plan->used), leaf))
        return 0;
    planner->plan->used.at[leaf / 8] |= (uint8_t)(1u << leaf % 8);
    if (checkpoint_index->kind == SOURCE_NATIVE)
        return 0;
    if (!tiles_collect(&planner->tiles, &checkpoint_index->layout, &checkpoint_index->index, leaf))
        return error_memory(err);
    int r = tiles_check(&planner->tiles, &checkpoint_index->layout, leaf, err);
    if (r == -EINVAL)
        error_prefix(err, "a file is missing, or is of another save");
    return r;
}

static int plan_rank(struct planner *planner, struct rank_load *rank, struct error *err) {
    const struct layout *wanted = rank->wanted;
    struct match *matches = new_array(wanted->leaves.count, sizeof *matches);
    int r = matches ? 0 : error_memory(err);
    for (uint32_t leaf = 0; r == 0 && leaf < wanted->leaves.count; leaf++) {
        struct match *match = &matches[leaf];
        if ((r = match_leaf(planner->checkpoint_index, wanted, leaf, &rank->options, match, err)) ==
                0 &&
            (r = use_leaf(planner, match->leaf, err)) == 0 &&
            (r = use_leaf(planner, match->scale, err)) == 0)
            r = locate_view(planner, match, err);
        if (r == 0 && match->leaf == NO_INDEX && !vec_push(&rank->missing, leaf))
            r = error_memory(err);
    }
    for (uint32_t shard = 0; r == 0 && shard < wanted->shards.count; shard++) {
        uint32_t leaf = wanted->shards.at[shard].leaf, stored = matches[leaf].leaf;
        if (!layout_is_value(wanted, leaf))
            r = stored == NO_INDEX ? 0 : plan_shard(planner, rank, shard, &matches[leaf], err);
        else if (!blobs_add(&rank->values,
                            stored == NO_INDEX
                                ? (struct span){0}
                                : checkpoint_index_value(planner->checkpoint_index, stored)))
            r = error_memory(err);
    }
    free(matches);
    return r;
}

static uint64_t file_size(const struct planner *planner, uint32_t file) {
    size_t count = planner->checkpoint_index->files.count;
    return file < count ? planner->checkpoint_index->files.at[file].size
                        : view_size(&planner->plan->views.at[file - count]);
}

static int compare_ranges(const void *left, const void *right) {
    const struct needed_range *a = left, *b = right;
    return a->file != b->file ? COMPARE(a->file, b->file) : COMPARE(a->begin, b->begin);
}

static bool lay_out_stream(const struct planner *planner, vec_ranges *ranges,
                           vec_segments *segments, uint64_t *stream_size) {
    uint64_t block = planner->checkpoint_index->block_size;
    if (ranges->count)
        qsort(ranges->at, ranges->count, sizeof(struct needed_range), compare_ranges);
    for (size_t i = 0; i < ranges->count; i++) {
        const struct needed_range *needed_range = &ranges->at[i];
        uint64_t begin = round_down(needed_range->begin, block);
        uint64_t end =
            MIN(round_up(needed_range->end, block), file_size(planner, needed_range->file));
        struct segment *last = segments->count ? vec_last(segments) : NULL;
        if (!last || last->file != needed_range->file || begin > last->file_offset + last->size) {
            if (!vec_push(segments, (struct segment){needed_range->file, begin, *stream_size, 0}))
                return false;
            last = vec_last(segments);
        }
        last->size = MAX(last->size, end - last->file_offset);
        *stream_size = last->stream_offset + round_up(last->size, block);
        if (needed_range->rank)
            needed_range->rank->pieces.at[needed_range->piece + PIECE_OFFSET] =
                last->stream_offset + needed_range->begin - last->file_offset;
    }
    return true;
}

static int compare_ranks(const void *left, const void *right) {
    return COMPARE(((const struct needed_range *)left)->rank,
                   ((const struct needed_range *)right)->rank);
}

/* Tries a stream for each rank. The single stream has been laid out already, for comparison. */
static bool lay_out_for_each_rank(struct planner *planner) {
    enum {
        MORE_PERCENT = 1
    };
    vec_ranges *all = &planner->ranges;
    struct load_plan *plan = planner->plan;
    uint64_t total = 0;
    if (all->count)
        qsort(all->at, all->count, sizeof(struct needed_range), compare_ranks);
    for (size_t first = 0, end = 0; first < all->count; first = end) {
        struct rank_load *rank = all->at[first].rank;
        while (end < all->count && all->at[end].rank == rank)
            end++;
        vec_ranges own = {.at = all->at + first, .count = end - first};
        if (!lay_out_stream(planner, &own, &rank->segments, &rank->stream_size))
            return false;
        total += rank->stream_size;
    }
    plan->stream_for_each_rank =
        total - plan->stream_size <= plan->stream_size / 100 * MORE_PERCENT;
    if (plan->stream_for_each_rank)
        return true;
    plan->segments.count = plan->stream_size = 0;
    return lay_out_stream(planner, all, &plan->segments, &plan->stream_size);
}

int load_plan_build(struct load_plan *plan, const struct checkpoint_index *checkpoint_index,
                    struct store *store, struct rank_load *ranks, size_t rank_count,
                    struct error *err) {
    struct planner planner = {.plan = plan, .checkpoint_index = checkpoint_index, .store = store};
    size_t size = divide_up(checkpoint_index->layout.leaves.count, 8);
    if (!buffer_extend(&plan->used, size))
        return error_memory(err);
    memset(plan->used.at, 0, size);
    int r = 0;
    for (size_t i = 0; r == 0 && i < rank_count; i++)
        r = plan_rank(&planner, &ranks[i], err);
    if (r == 0 &&
        (!lay_out_stream(&planner, &planner.ranges, &plan->segments, &plan->stream_size) ||
         !lay_out_stream(&planner, &planner.direct_ranges, &plan->direct_segments,
                         &(uint64_t){0}) ||
         (plan->stream_for_each_rank && !lay_out_for_each_rank(&planner))))
        r = error_memory(err);
    vec_free(&planner.ranges);
    vec_free(&planner.direct_ranges);
    vec_free(&planner.tiles);
    intern_free(&planner.views);
    return r;
}

void load_plan_free(struct load_plan *plan) {
    vec_free(&plan->segments);
    vec_free(&plan->direct_segments);
    vec_free(&plan->views);
    buffer_free(&plan->used);
}

void rank_load_free(struct rank_load *rank) {
    vec_free(&rank->pieces);
    vec_free(&rank->segments);
    for (size_t i = 0; i < rank->direct_copies.count; i++)
        vec_free(&rank->direct_copies.at[i].pieces);
    vec_free(&rank->direct_copies);
    blobs_free(&rank->values);
    vec_free(&rank->missing);
}
