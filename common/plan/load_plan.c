#include "common/plan/load_plan.h"

/* The bytes of a file that a piece spans. */
struct need {
    uint32_t file;
    uint64_t begin, end;
    vec_u64 *pieces;
    size_t piece;
};

struct planner {
    const struct catalogue *catalogue;
    VEC(struct need) needs;
};

/* What a wanted shard takes from a stored one. */
struct cut {
    vec_u64 *pieces;
    uint32_t shard, file;
    unsigned dims, element_size;
    bool whole; /* both shards are the same box */
    uint64_t start[MAX_DIMS], extent[MAX_DIMS], stride[MAX_DIMS];
};

static uint64_t span_from(const struct cut *cut, unsigned d) {
    uint64_t last = 0;
    for (; d < cut->dims; d++)
        last += (cut->extent[d] - 1) * cut->stride[d];
    return (last + 1) * cut->element_size;
}

static bool add_piece(struct planner *planner, const struct cut *cut, uint64_t offset) {
    vec_u64 *words = cut->pieces;
    unsigned dims = cut->whole ? 0 : cut->dims;
    struct need need = {cut->file, offset, offset + span_from(cut, 0), words, words->count};
    if (!vec_push(&planner->needs, need) ||
        !vec_reserve(words, PIECE_HEAD_WORDS + (size_t)dims * PIECE_AXIS_WORDS))
        return false;
    words->at[words->count++] = cut->shard;
    words->at[words->count++] = 0; /* known once the segments are */
    words->at[words->count++] = dims;
    for (unsigned d = 0; d < dims; d++) {
        words->at[words->count++] = cut->start[d];
        words->at[words->count++] = cut->extent[d];
        words->at[words->count++] = cut->stride[d];
    }
    return true;
}

/* A piece's whole span is read, so a cut is split wherever it jumps a block or more. */
static bool add_pieces(struct planner *planner, struct cut *cut, unsigned d, uint64_t offset) {
    while (d < cut->dims && cut->extent[d] == 1)
        d++;
    if (d == cut->dims)
        return add_piece(planner, cut, offset);
    uint64_t step = cut->stride[d] * cut->element_size;
    if (step - span_from(cut, d + 1) < planner->catalogue->block_size)
        return add_piece(planner, cut, offset);

    uint64_t start = cut->start[d], extent = cut->extent[d];
    bool ok = true;
    cut->extent[d] = 1;
    for (uint64_t i = 0; ok && i < extent; i++) {
        cut->start[d] = start + i;
        ok = add_pieces(planner, cut, d + 1, offset + i * step);
    }
    cut->start[d] = start;
    cut->extent[d] = extent;
    return ok;
}

static bool plan_shard(struct planner *planner, struct rank_load *rank, uint32_t shard,
                       uint32_t leaf) {
    const struct catalogue *catalogue = planner->catalogue;
    struct box wanted = layout_box(rank->wanted, shard);
    struct cut cut;
    cut.pieces = &rank->pieces;
    cut.shard = shard;
    cut.dims = wanted.dims;
    cut.element_size = layout_element_size(&catalogue->layout, leaf);
    for (uint32_t i = catalogue->index.starts[leaf]; i < catalogue->index.starts[leaf + 1]; i++) {
        uint32_t source = catalogue->index.shards[i];
        struct box stored = layout_box(&catalogue->layout, source);
        if (!box_intersect(wanted, stored, cut.start, cut.extent))
            continue;
        strides_of(stored.extent, stored.dims, cut.stride);
        uint64_t skipped = 0;
        for (unsigned d = 0; d < cut.dims; d++) {
            skipped += (cut.start[d] - stored.offset[d]) * cut.stride[d];
            cut.start[d] -= wanted.offset[d];
        }
        cut.whole = box_compare(wanted, stored) == 0;
        cut.file = catalogue->places[source].file;
        if (!add_pieces(planner, &cut, 0,
                        catalogue->places[source].offset + skipped * cut.element_size))
            return false;
    }
    return true;
}

static int match_leaf(const struct catalogue *catalogue, struct rank_load *rank, uint32_t leaf,
                      uint32_t *match, struct error *err) {
    const struct layout *wanted = rank->wanted, *stored = &catalogue->layout;
    *match = catalogue_find(catalogue, layout_path(wanted, leaf));
    if (*match == NO_INDEX) {
        if (!rank->allow_missing)
            return error_set(err, -ENOKEY,
                             "the checkpoint has no '%s'; `dcpctl inspect` lists its keys, and a "
                             "load that is not strict skips missing ones",
                             show_name(wanted, leaf).text);
        return vec_push(&rank->missing, leaf) ? 0 : error_memory(err);
    }
    if (layout_is_value(wanted, leaf) && layout_is_value(stored, *match))
        return 0;
    if (wanted->leaves.at[leaf].type == stored->leaves.at[*match].type &&
        layout_same_shape(wanted, leaf, stored, *match))
        return 0;
    return error_set(err, -EINVAL, "'%s' was saved as %s and cannot be loaded into %s",
                     show_name(wanted, leaf).text, show_leaf(stored, *match).text,
                     show_leaf(wanted, leaf).text);
}

static int plan_rank(struct planner *planner, struct rank_load *rank, struct error *err) {
    const struct layout *wanted = rank->wanted;
    uint32_t *matches = new_array(wanted->leaves.count, sizeof *matches);
    int r = matches ? 0 : error_memory(err);
    for (uint32_t leaf = 0; r == 0 && leaf < wanted->leaves.count; leaf++)
        r = match_leaf(planner->catalogue, rank, leaf, &matches[leaf], err);
    for (uint32_t shard = 0; r == 0 && shard < wanted->shards.count; shard++) {
        uint32_t leaf = wanted->shards.at[shard].leaf, match = matches[leaf];
        bool ok = true;
        if (layout_is_value(wanted, leaf))
            ok = blobs_add(&rank->values, match == NO_INDEX
                                              ? (struct span){0}
                                              : catalogue_value(planner->catalogue, match));
        else if (match != NO_INDEX)
            ok = plan_shard(planner, rank, shard, match);
        if (!ok)
            r = error_memory(err);
    }
    free(matches);
    return r;
}

static int compare_needs(const void *left, const void *right) {
    const struct need *a = left, *b = right;
    return a->file != b->file ? COMPARE(a->file, b->file) : COMPARE(a->begin, b->begin);
}

static bool lay_out_stream(struct planner *planner, struct load_plan *plan) {
    uint64_t block = planner->catalogue->block_size;
    if (planner->needs.count)
        qsort(planner->needs.at, planner->needs.count, sizeof(struct need), compare_needs);
    for (size_t i = 0; i < planner->needs.count; i++) {
        const struct need *need = &planner->needs.at[i];
        uint64_t begin = round_down(need->begin, block);
        uint64_t end = MIN(round_up(need->end, block), planner->catalogue->files[need->file].size);
        struct segment *last = plan->segments.count ? vec_last(&plan->segments) : NULL;
        if (!last || last->file != need->file || begin > last->file_offset + last->size) {
            if (!vec_push(&plan->segments,
                          (struct segment){need->file, begin, plan->stream_size, 0}))
                return false;
            last = vec_last(&plan->segments);
        }
        last->size = MAX(last->size, end - last->file_offset);
        plan->stream_size = last->stream_offset + round_up(last->size, block);
        need->pieces->at[need->piece + PIECE_OFFSET] =
            last->stream_offset + need->begin - last->file_offset;
    }
    return true;
}

int load_plan_build(struct load_plan *plan, const struct catalogue *catalogue,
                    struct rank_load *ranks, size_t rank_count, struct error *err) {
    struct planner planner = {.catalogue = catalogue};
    int r = 0;
    for (size_t i = 0; r == 0 && i < rank_count; i++)
        r = plan_rank(&planner, &ranks[i], err);
    if (r == 0 && !lay_out_stream(&planner, plan))
        r = error_memory(err);
    vec_free(&planner.needs);
    return r;
}

void load_plan_free(struct load_plan *plan) {
    vec_free(&plan->segments);
}

void rank_load_free(struct rank_load *rank) {
    vec_free(&rank->pieces);
    blobs_free(&rank->values);
    vec_free(&rank->missing);
}
