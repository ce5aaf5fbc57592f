#include "common/plan/load_plan.h"
#include "common/tensor/tiling.h"

/* The bytes of a file that a piece spans. */
struct need {
    uint32_t file;
    uint64_t begin, end;
    struct rank_load *rank; /* NULL for a loan */
    size_t piece;
};

typedef VEC(struct need) vec_needs;

struct planner {
    struct load_plan *plan;
    const struct checkpoint_index *checkpoint_index;
    struct store *store;
    vec_needs needs, lent;
    struct intern views;
    vec_tiles tiles;
};

/* What a wanted shard takes from a stored one. */
struct cut {
    struct rank_load *rank;
    uint32_t shard, file;
    unsigned dims, element_size;
    bool whole; /* both shards are the same box */
    uint64_t start[MAX_DIMS], extent[MAX_DIMS], stride[MAX_DIMS];
    uint8_t order[MAX_DIMS]; /* the dimensions as they are stored, from the outermost */
};

static uint64_t reach_from(const struct cut *cut, unsigned level) {
    uint64_t last = 0;
    for (; level < cut->dims; level++)
        last += (cut->extent[cut->order[level]] - 1) * cut->stride[cut->order[level]];
    return (last + 1) * cut->element_size;
}

static struct direct_copy *loan_of(struct rank_load *rank, uint32_t staging) {
    for (size_t i = 0; i < rank->direct_copies.count; i++)
        if (rank->direct_copies.at[i].staging == staging)
            return &rank->direct_copies.at[i];
    return vec_push(&rank->direct_copies, (struct direct_copy){.staging = staging})
               ? vec_last(&rank->direct_copies)
               : NULL;
}

static bool add_piece(struct planner *planner, const struct cut *cut, uint64_t offset) {
    struct rank_load *rank = cut->rank;
    struct file_location home =
        rank->locations && cut->file < planner->checkpoint_index->files.count
            ? rank->locations[cut->file]
            : (struct file_location){NO_INDEX, 0};
    struct direct_copy *direct_copy = home.staging == NO_INDEX ? NULL : loan_of(rank, home.staging);
    vec_u64 *words = direct_copy ? &direct_copy->pieces : &rank->pieces;
    unsigned dims = cut->whole ? 0 : cut->dims;
    struct need need = {cut->file, offset, offset + reach_from(cut, 0), direct_copy ? NULL : rank,
                        words->count};
    vec_needs *needs = direct_copy ? &planner->lent : &planner->needs;
    if (!vec_push(needs, need) ||
        !vec_reserve(words, PIECE_HEAD_WORDS + (size_t)dims * PIECE_AXIS_WORDS))
        return false;
    words->at[words->count++] = cut->shard;
    words->at[words->count++] =
        home.offset + offset; /* in the stream, known once the segments are */
    words->at[words->count++] = dims;
    for (unsigned d = 0; d < dims; d++) {
        words->at[words->count++] = cut->start[d];
        words->at[words->count++] = cut->extent[d];
        words->at[words->count++] = cut->stride[d];
    }
    return true;
}

/* A piece's whole span is read, so a cut is split wherever it jumps a block or more. */
static bool add_pieces(struct planner *planner, struct cut *cut, unsigned level, uint64_t offset) {
    while (level < cut->dims && cut->extent[cut->order[level]] == 1)
        level++;
    if (level == cut->dims)
        return add_piece(planner, cut, offset);
    unsigned d = cut->order[level];
    uint64_t step = cut->stride[d] * cut->element_size;
    if (step - reach_from(cut, level + 1) < planner->checkpoint_index->block_size)
        return add_piece(planner, cut, offset);

    uint64_t start = cut->start[d], extent = cut->extent[d];
    bool ok = true;
    cut->extent[d] = 1;
    for (uint64_t i = 0; ok && i < extent; i++) {
        cut->start[d] = start + i;
        ok = add_pieces(planner, cut, level + 1, offset + i * step);
    }
    cut->start[d] = start;
    cut->extent[d] = extent;
    return ok;
}

/* Ranks that convert alike share a view, and so its blocks. */
static bool add_view(struct planner *planner, const struct view *view, uint32_t *file) {
    int added =
        intern_add(&planner->views, (struct span){(const uint8_t *)view, sizeof *view}, file);
    if (added < 0 || (added && !vec_push(&planner->plan->views, *view)))
        return false;
    *file += (uint32_t)planner->checkpoint_index->files.count;
    return true;
}

/* Moves a place into the view of its file that is cast. */
static bool cast_place(struct planner *planner, struct view view, struct place *place) {
    uint64_t size = dtype_get(view.from)->size;
    view.file = place->file;
    view.offset = place->offset % size;
    view.count = (planner->checkpoint_index->files.at[place->file].size - view.offset) / size;
    place->offset = place->offset / size * dtype_get(view.to)->size;
    return add_view(planner, &view, &place->file);
}

/* The cut has its strides, and what the two boxes share. */
static bool add_cut(struct planner *planner, struct cut *cut, struct box wanted, struct box stored,
                    struct place place) {
    uint64_t skipped = 0;
    for (unsigned d = 0; d < cut->dims; d++) {
        skipped += (cut->start[d] - stored.offset[d]) * cut->stride[d];
        cut->start[d] -= wanted.offset[d];
    }
    order_by_stride(cut->stride, cut->dims, cut->order);
    cut->whole = !planner->checkpoint_index->locate && box_compare(wanted, stored) == 0;
    cut->file = place.file;
    return add_pieces(planner, cut, 0, place.offset + skipped * cut->element_size);
}

/* A scaled view needs the elements of its tensor, and of the scales, in row-major order. */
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
    struct cut cut;
    cut.rank = rank;
    cut.shard = shard;
    cut.dims = wanted.dims;
    cut.element_size = dtype_get(match->view.to)->size;

    if (match->scale != NO_INDEX) {
        struct box whole = {wanted.dims, origin,
                            layout_shape(rank->wanted, rank->wanted->shards.at[shard].leaf)};
        struct place place = {0};
        strides_of(whole.extent, whole.dims, cut.stride);
        bool ok = !box_intersect(wanted, whole, cut.start, cut.extent) ||
                  (add_view(planner, &match->view, &place.file) &&
                   add_cut(planner, &cut, wanted, whole, place));
        return ok ? 0 : error_memory(err);
    }
    const uint32_t *starts = &checkpoint_index->index.starts[match->leaf];
    for (uint32_t i = starts[0]; i < starts[1]; i++) {
        uint32_t source = checkpoint_index->index.shards[i];
        struct box stored = layout_box(&checkpoint_index->layout, source);
        if (!box_intersect(wanted, stored, cut.start, cut.extent))
            continue;
        struct place place = checkpoint_index->places.at[source];
        strides_of(stored.extent, stored.dims, cut.stride);
        if (checkpoint_index->locate &&
            checkpoint_index->locate(checkpoint_index, planner->store, source, &place.offset,
                                     cut.stride, err) < 0)
            return error_code(err);
        if ((match->view.kind == VIEW_CAST && !cast_place(planner, match->view, &place)) ||
            !add_cut(planner, &cut, wanted, stored, place))
            return error_memory(err);
    }
    return 0;
}

/* A foreign checkpoint with a gap in one tensor can still give the others. */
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

static int compare_needs(const void *left, const void *right) {
    const struct need *a = left, *b = right;
    return a->file != b->file ? COMPARE(a->file, b->file) : COMPARE(a->begin, b->begin);
}

static bool lay_out_stream(const struct planner *planner, vec_needs *needs, vec_segments *segments,
                           uint64_t *stream_size) {
    uint64_t block = planner->checkpoint_index->block_size;
    if (needs->count)
        qsort(needs->at, needs->count, sizeof(struct need), compare_needs);
    for (size_t i = 0; i < needs->count; i++) {
        const struct need *need = &needs->at[i];
        uint64_t begin = round_down(need->begin, block);
        uint64_t end = MIN(round_up(need->end, block), file_size(planner, need->file));
        struct segment *last = segments->count ? vec_last(segments) : NULL;
        if (!last || last->file != need->file || begin > last->file_offset + last->size) {
            if (!vec_push(segments, (struct segment){need->file, begin, *stream_size, 0}))
                return false;
            last = vec_last(segments);
        }
        last->size = MAX(last->size, end - last->file_offset);
        *stream_size = last->stream_offset + round_up(last->size, block);
        if (need->rank)
            need->rank->pieces.at[need->piece + PIECE_OFFSET] =
                last->stream_offset + need->begin - last->file_offset;
    }
    return true;
}

static int compare_ranks(const void *left, const void *right) {
    return COMPARE(((const struct need *)left)->rank, ((const struct need *)right)->rank);
}

/* The one stream has been laid out. */
static bool lay_out_for_each_rank(struct planner *planner) {
    enum {
        MORE_PERCENT = 1
    };
    vec_needs *all = &planner->needs;
    struct load_plan *plan = planner->plan;
    uint64_t total = 0;
    if (all->count)
        qsort(all->at, all->count, sizeof(struct need), compare_ranks);
    for (size_t first = 0, end = 0; first < all->count; first = end) {
        struct rank_load *rank = all->at[first].rank;
        while (end < all->count && all->at[end].rank == rank)
            end++;
        vec_needs own = {.at = all->at + first, .count = end - first};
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
        (!lay_out_stream(&planner, &planner.needs, &plan->segments, &plan->stream_size) ||
         !lay_out_stream(&planner, &planner.lent, &plan->direct_segments, &(uint64_t){0}) ||
         (plan->stream_for_each_rank && !lay_out_for_each_rank(&planner))))
        r = error_memory(err);
    vec_free(&planner.needs);
    vec_free(&planner.lent);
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
