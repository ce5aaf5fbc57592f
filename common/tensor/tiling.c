#include "common/tensor/tiling.h"

static int compare_tiles(const void *left, const void *right) {
    const struct tile *a = left, *b = right;
    int order = box_compare(a->box, b->box);
    return order                ? order
           : a->rank != b->rank ? COMPARE(a->rank, b->rank)
                                : COMPARE(a->shard, b->shard);
}

bool tiles_collect(vec_tiles *tiles, const struct layout *layout, const struct leaf_index *index,
                   uint32_t leaf) {
    tiles->count = 0;
    if (!vec_reserve(tiles, index->starts[leaf + 1] - index->starts[leaf]))
        return false;
    bool sorted = true;
    for (uint32_t i = index->starts[leaf]; i < index->starts[leaf + 1]; i++) {
        uint32_t shard = index->shards[i];
        struct tile tile = {layout_box(layout, shard), shard, layout->shards.at[shard].rank};
        if (!box_volume(tile.box))
            continue;
        sorted = sorted && (!tiles->count || compare_tiles(vec_last(tiles), &tile) < 0);
        tiles->at[tiles->count++] = tile;
    }
    if (!sorted)
        qsort(tiles->at, tiles->count, sizeof *tiles->at, compare_tiles);
    return true;
}

/* The check sweeps one dimension at a time. Between two neighbouring edges the same tiles are
 * active, and those must in turn tile the remaining dimensions. */
struct sweep {
    unsigned dims;
    const uint64_t *shape;
    uint64_t point[MAX_DIMS];      /* the element under examination */
    const struct tile *overlap[2]; /* set when two tiles hold it */
};

enum {
    SWEEP_FAULT = 1
};

static int compare_offsets(const void *left, const void *right, void *dimension) {
    const struct tile *const *a = left, *const *b = right;
    unsigned d = *(unsigned *)dimension;
    return COMPARE((*a)->box.offset[d], (*b)->box.offset[d]);
}

static uint64_t end_of(const struct tile *tile, unsigned d) {
    return tile->box.offset[d] + tile->box.extent[d];
}

/* Returns 0, SWEEP_FAULT or -ENOMEM. Reorders `tiles`. */
static int sweep_from(struct sweep *sweep, unsigned d, const struct tile **tiles, size_t count) {
    if (count == 0 || (d == sweep->dims && count > 1)) {
        memset(sweep->point + d, 0, (sweep->dims - d) * sizeof *sweep->point);
        if (count)
            memcpy(sweep->overlap, tiles, sizeof sweep->overlap);
        return SWEEP_FAULT;
    }
    /* The common case: one tile, which spans the dimensions that are left. */
    unsigned spanned = d;
    while (count == 1 && spanned < sweep->dims &&
           tiles[0]->box.extent[spanned] == sweep->shape[spanned])
        spanned++;
    if (spanned == sweep->dims)
        return 0;

    const struct tile *few[8];
    const struct tile **active = count <= COUNT_OF(few) ? few : malloc(count * sizeof *active);
    if (!active)
        return -ENOMEM;
    if (d > 0 && count > 1)
        qsort_r(tiles, count, sizeof *tiles, compare_offsets, &d);
    int r = 0;
    size_t next = 0, active_count = 0;
    for (uint64_t at = 0, edge; r == 0 && at < sweep->shape[d]; at = edge) {
        while (next < count && tiles[next]->box.offset[d] == at)
            active[active_count++] = tiles[next++];
        edge = next < count ? tiles[next]->box.offset[d] : sweep->shape[d];
        size_t kept = 0;
        for (size_t i = 0; i < active_count; i++) {
            if (end_of(active[i], d) > at) {
                edge = MIN(edge, end_of(active[i], d));
                active[kept++] = active[i];
            }
        }
        active_count = kept;
        sweep->point[d] = at;
        r = sweep_from(sweep, d + 1, active, active_count);
    }
    if (active != few)
        free(active);
    return r;
}

static int report_gap(const struct sweep *sweep, const vec_tiles *tiles, const char *name,
                      struct error *err) {
    enum {
        LISTED = 4
    };
    struct buffer held = {0};
    for (size_t i = 0; i < MIN(tiles->count, LISTED); i++) {
        struct box box = tiles->at[i].box;
        buffer_print(&held, "%srank %u holds %s at %s", i ? ", " : "", tiles->at[i].rank,
                     show_numbers(box.extent, box.dims).text,
                     show_numbers(box.offset, box.dims).text);
    }
    int r = error_set(err, -EINVAL,
                      "the shards of '%s' leave a gap in its shape %s: no rank holds element %s "
                      "(%s%s)",
                      name, show_numbers(sweep->shape, sweep->dims).text,
                      show_numbers(sweep->point, sweep->dims).text,
                      tiles->count ? buffer_text(&held) : "it has no shards",
                      tiles->count > LISTED ? ", ..." : "");
    buffer_free(&held);
    return r;
}

static int report_overlap(const struct sweep *sweep, const char *name, struct error *err) {
    const struct tile *a = sweep->overlap[0], *b = sweep->overlap[1];
    unsigned dims = sweep->dims;
    return error_set(err, -EINVAL,
                     "the shards of '%s' overlap at element %s: rank %u holds %s at %s and rank %u "
                     "holds %s at %s; shards must be equal or apart",
                     name, show_numbers(sweep->point, dims).text, a->rank,
                     show_numbers(a->box.extent, dims).text, show_numbers(a->box.offset, dims).text,
                     b->rank, show_numbers(b->box.extent, dims).text,
                     show_numbers(b->box.offset, dims).text);
}

int tiles_check(const vec_tiles *tiles, const struct layout *layout, uint32_t leaf,
                struct error *err) {
    struct sweep sweep = {.dims = layout->leaves.at[leaf].dims,
                          .shape = layout_shape(layout, leaf)};
    if (!volume_of(sweep.shape, sweep.dims))
        return 0;
    const struct tile **distinct = new_array(tiles->count, sizeof *distinct);
    if (!distinct)
        return error_memory(err);
    size_t count = 0;
    for (size_t i = 0; i < tiles->count; i++)
        if (i == 0 || box_compare(tiles->at[i - 1].box, tiles->at[i].box) != 0)
            distinct[count++] = &tiles->at[i];
    int r = sweep_from(&sweep, 0, distinct, count);
    free(distinct);
    if (r != SWEEP_FAULT)
        return r < 0 ? error_memory(err) : 0;
    return sweep.overlap[0] ? report_overlap(&sweep, show_name(layout, leaf).text, err)
                            : report_gap(&sweep, tiles, show_name(layout, leaf).text, err);
}
