#include "common/copy/region.h"
#include "common/tensor/box.h"

/* One dimension of a region. Everything but the extent counts bytes. */
struct axis {
    uint64_t extent, stream_stride;
    int64_t address_stride;
    uint64_t inner_span; /* the bytes of the stream that one step along this axis spans */
};

/* Runs of `width` bytes that are contiguous both in memory and in the stream. They repeat along the
 * axes, which are listed from the innermost out. */
struct region {
    uint64_t begin, end;
    uint64_t reach; /* the highest end of this and all earlier regions */
    uint64_t address, width;
    uint32_t route, dims;
    size_t axes;
};

bool shard_memory_bounds(const struct shard_memory *memory, uint64_t *begin, uint64_t *end) {
    int64_t low = 0, high = memory->element_size;
    for (unsigned d = 0; d < memory->dims; d++) {
        int64_t reach;
        if (memory->extent[d] == 0 ||
            __builtin_mul_overflow(memory->extent[d] - 1, memory->strides[d], &reach) ||
            __builtin_mul_overflow(reach, memory->element_size, &reach))
            return false;
        int64_t *side = reach < 0 ? &low : &high;
        if (__builtin_add_overflow(*side, reach, side))
            return false;
    }
    return !__builtin_add_overflow(memory->address, low, begin) &&
           !__builtin_add_overflow(memory->address, high, end);
}

bool shard_memory_within(const struct shard_memory *memory, uint64_t base, uint64_t size) {
    uint64_t low, high;
    return shard_memory_bounds(memory, &low, &high) && low >= base && high - base <= size;
}

static uint64_t word_at(const uint8_t *words, size_t index) {
    uint64_t word;
    memcpy(&word, words + index * sizeof word, sizeof word);
    return word;
}

/* Adds an axis around those that the region has so far, and merges it with them where it can. Until
 * the region is complete, its `end` holds its span. */
static int add_axis(struct regions *regions, struct region *region, struct axis axis) {
    uint64_t length;
    axis.inner_span = region->end;
    if (axis.stream_stride < axis.inner_span ||
        __builtin_mul_overflow(axis.extent - 1, axis.stream_stride, &length) ||
        __builtin_add_overflow(region->end, length, &region->end))
        return -EBADMSG;
    struct axis *inner = region->dims ? vec_last(&regions->axes) : NULL;
    if (!inner && axis.stream_stride == region->width &&
        (uint64_t)axis.address_stride == region->width) {
        region->width *= axis.extent;
    } else if (inner && axis.stream_stride == inner->extent * inner->stream_stride &&
               (uint64_t)axis.address_stride == inner->extent * (uint64_t)inner->address_stride) {
        inner->extent *= axis.extent;
    } else {
        region->dims++;
        return vec_push(&regions->axes, axis) ? 0 : -ENOMEM;
    }
    return 0;
}

static int add_region(struct regions *regions, const uint8_t *piece,
                      const struct shard_memory *memory, uint64_t stream_size) {
    uint64_t dims = word_at(piece, PIECE_DIMS), size = memory->element_size;
    if (dims && dims != memory->dims)
        return -EBADMSG;
    struct region region = {.begin = word_at(piece, PIECE_OFFSET),
                            .end = size,
                            .address = memory->address,
                            .width = size,
                            .route = memory->route,
                            .axes = regions->axes.count};
    uint64_t strides[MAX_DIMS];
    uint8_t order[MAX_DIMS];
    strides_of(memory->extent, memory->dims, strides);
    for (unsigned d = 0; d < dims; d++)
        strides[d] = word_at(piece, PIECE_HEAD_WORDS + (size_t)d * PIECE_AXIS_WORDS + PIECE_STRIDE);
    order_by_stride(strides, memory->dims, order);
    for (unsigned level = memory->dims; level--;) {
        unsigned d = order[level];
        uint64_t start = 0, extent = memory->extent[d], stride = strides[d];
        if (dims) {
            size_t at = PIECE_HEAD_WORDS + (size_t)d * PIECE_AXIS_WORDS;
            start = word_at(piece, at + PIECE_START);
            extent = word_at(piece, at + PIECE_EXTENT);
        }
        if (extent == 0 || extent > memory->extent[d] || start > memory->extent[d] - extent ||
            __builtin_mul_overflow(stride, size, &stride))
            return -EBADMSG;
        uint64_t address_stride = (uint64_t)memory->strides[d] * size;
        region.address += start * address_stride;
        int r = extent > 1 ? add_axis(regions, &region,
                                      (struct axis){extent, stride, (int64_t)address_stride, 0})
                           : 0;
        if (r < 0)
            return r;
    }
    if (region.begin > stream_size || region.end > stream_size - region.begin)
        return -EBADMSG;
    region.end += region.begin;
    return vec_push(&regions->list, region) ? 0 : -ENOMEM;
}

static int compare_regions(const void *left, const void *right) {
    return COMPARE(((const struct region *)left)->begin, ((const struct region *)right)->begin);
}

static void order(struct regions *regions) {
    struct region *list = regions->list.at;
    for (size_t i = 1; i < regions->list.count; i++) {
        if (list[i].begin < list[i - 1].begin) {
            qsort(list, regions->list.count, sizeof *list, compare_regions);
            break;
        }
    }
    for (size_t i = 0; i < regions->list.count; i++)
        list[i].reach = MAX(list[i].end, i ? list[i - 1].reach : 0);
}

int regions_build(struct regions *regions, struct span pieces, uint64_t stream_size,
                  locate_shard *locate, void *context, struct error *err) {
    int r = 0;
    while (r >= 0 && pieces.size >= PIECE_HEAD_WORDS * sizeof(uint64_t)) {
        uint64_t dims = word_at(pieces.data, PIECE_DIMS);
        size_t size = (PIECE_HEAD_WORDS + dims * PIECE_AXIS_WORDS) * sizeof(uint64_t);
        if (dims > MAX_DIMS || size > pieces.size)
            break;
        struct shard_memory memory;
        r = locate(context, word_at(pieces.data, PIECE_SHARD), &memory);
        if (r > 0)
            r = add_region(regions, pieces.data, &memory, stream_size);
        pieces.data += size;
        pieces.size -= size;
    }
    if (r == -ENOMEM)
        return error_memory(err);
    if (r < 0 || pieces.size)
        return error_set(err, -EBADMSG, "the plan does not fit the shards that it is for");
    order(regions);
    return 0;
}

struct walk {
    const struct region *region;
    const struct axis *axes;
    uint64_t begin, end;
    int (*visit)(void *context, const struct rows *rows);
    void *context;
};

/* Walks the `dims` innermost axes, from a start that overlaps the wanted range. */
static int walk_axes(const struct walk *walk, unsigned dims, uint64_t address, uint64_t stream) {
    const struct region *region = walk->region;
    if (dims == 0) {
        uint64_t begin = MAX(stream, walk->begin), end = MIN(stream + region->width, walk->end);
        struct rows run = {region->route, address + (begin - stream), begin, end - begin, 1, 0, 0};
        return walk->visit(walk->context, &run);
    }
    const struct axis *axis = &walk->axes[dims - 1];
    uint64_t first = stream + axis->inner_span > walk->begin
                         ? 0
                         : (walk->begin - stream - axis->inner_span) / axis->stream_stride + 1;
    uint64_t last = MIN(axis->extent, divide_up(walk->end - stream, axis->stream_stride));
    int r = 0;
    for (uint64_t i = first; r >= 0 && i < last;) {
        uint64_t at = stream + i * axis->stream_stride;
        uint64_t from = address + i * (uint64_t)axis->address_stride;
        if (dims == 1 && at >= walk->begin && at + region->width <= walk->end) {
            uint64_t whole = (walk->end - at - region->width) / axis->stream_stride + 1;
            struct rows rows = {region->route,
                                from,
                                at,
                                region->width,
                                MIN(whole, last - i),
                                axis->address_stride,
                                axis->stream_stride};
            r = walk->visit(walk->context, &rows);
            i += rows.count;
        } else {
            r = walk_axes(walk, dims - 1, from, at);
            i++;
        }
    }
    return r;
}

int regions_walk(const struct regions *regions, uint64_t begin, uint64_t end,
                 int (*visit)(void *context, const struct rows *rows), void *context) {
    const struct region *list = regions->list.at;
    size_t low = 0, high = regions->list.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (list[middle].reach <= begin)
            low = middle + 1;
        else
            high = middle;
    }
    int r = 0;
    for (size_t i = low; r >= 0 && i < regions->list.count && list[i].begin < end; i++) {
        if (list[i].end <= begin)
            continue;
        struct walk walk = {&list[i], list[i].dims ? regions->axes.at + list[i].axes : NULL,
                            begin,    end,
                            visit,    context};
        r = walk_axes(&walk, list[i].dims, list[i].address, list[i].begin);
    }
    return r;
}

uint64_t regions_size(const struct regions *regions) {
    uint64_t total = 0;
    for (size_t i = 0; i < regions->list.count; i++) {
        const struct region *region = &regions->list.at[i];
        uint64_t size = region->width;
        for (uint32_t d = 0; d < region->dims; d++)
            size *= regions->axes.at[region->axes + d].extent;
        total += size;
    }
    return total;
}

void regions_free(struct regions *regions) {
    vec_free(&regions->list);
    vec_free(&regions->axes);
}
