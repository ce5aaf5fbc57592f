#include "common/export/window.h"

#include "common/copy/host.h"

/* A multiple of every block size. */
#define CHUNK (4 * MIB)
#define HUGE_PAGE (2 * MIB)

/* The window's contents, described as the shards of a rank. */
struct target {
    struct layout layout;
    vec_u64 addresses;
    uint64_t strides[MAX_DIMS]; /* of the shard that was located last */
};

static uint8_t *allocate(size_t size) {
    size = round_up(size, HUGE_PAGE);
    return prefer_huge_pages(aligned_alloc(HUGE_PAGE, size), size);
}

bool window_init(struct window *window, const struct output *output, size_t size) {
    *window = (struct window){.output = output, .data = allocate(size), .chunk = allocate(CHUNK)};
    return window->data && window->chunk &&
           reader_init(&window->reader, output->source, output->checkpoint_index,
                       &window->plan.views);
}

void window_free(struct window *window) {
    reader_free(&window->reader);
    free(window->data);
    free(window->chunk);
}

/* Adds the fewest boxes that make up the elements from `first` to `end` in row-major order. */
static int add_elements(struct target *target, uint32_t leaf, uint64_t first, uint64_t end,
                        const uint8_t *address, struct error *err) {
    const uint64_t *shape = layout_shape(&target->layout, leaf);
    unsigned dims = target->layout.leaves.at[leaf].dims;
    uint64_t strides[MAX_DIMS], offset[MAX_DIMS], extent[MAX_DIMS];
    strides_of(shape, dims, strides);
    while (first < end) {
        for (unsigned d = 0; d < dims; d++) {
            offset[d] = first / strides[d] % shape[d];
            uint64_t whole = first % strides[d] ? 0 : (end - first) / strides[d];
            extent[d] = MAX(MIN(whole, shape[d] - offset[d]), 1);
        }
        int r = layout_add_shard(&target->layout, leaf, 0, offset, extent, err);
        if (r < 0 || !vec_push(&target->addresses, (uintptr_t)address))
            return r < 0 ? r : error_memory(err);
        first += volume_of(extent, dims);
        address += volume_of(extent, dims) * layout_element_size(&target->layout, leaf);
    }
    return 0;
}

static int build_target(const struct window *window, const struct output_file *file, uint64_t begin,
                        uint64_t end, struct target *target, struct error *err) {
    const struct layout *offer = &window->output->offer;
    const struct output_tensor *tensors = window->output->tensors.at + file->first;
    size_t low = 0;
    for (size_t high = file->count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        *(tensors[middle].offset <= begin ? &low : &high) = middle;
    }
    int r = 0;
    for (size_t i = low; r >= 0 && i < file->count && tensors[i].offset < end; i++) {
        uint64_t start = tensors[i].offset, size = layout_element_size(offer, tensors[i].leaf);
        uint64_t from = MAX(start, begin);
        uint64_t to = MIN(start + layout_leaf_bytes(offer, tensors[i].leaf), end);
        uint32_t leaf;
        if (size && from < to &&
            (r = layout_copy_leaf(&target->layout, offer, tensors[i].leaf, &leaf, err)) >= 0)
            r = add_elements(target, leaf, (from - start) / size, (to - start) / size,
                             window->data + (from - begin), err);
    }
    return MIN(r, 0);
}

static int locate(void *context, uint64_t shard, struct shard_memory *memory) {
    struct target *target = context;
    struct box box = layout_box(&target->layout, shard);
    strides_of(box.extent, box.dims, target->strides);
    *memory = (struct shard_memory){
        .address = target->addresses.at[shard],
        .element_size = layout_element_size(&target->layout, target->layout.shards.at[shard].leaf),
        .dims = box.dims,
        .extent = box.extent,
        .strides = (const int64_t *)target->strides,
    };
    return 1;
}

struct chunk {
    const struct copy_kernel *kernel;
    uint8_t *data;
    uint64_t begin;
};

static int copy_rows(void *context, const struct rows *rows) {
    const struct chunk *chunk = context;
    host_copy_rows(chunk->kernel, rows, chunk->data + (rows->stream - chunk->begin), false);
    return 0;
}

static int read_segments(struct window *window, const struct regions *regions, struct error *err) {
    const vec_segments *segments = &window->plan.segments;
    struct chunk chunk = {copy_kernel_best(), window->chunk, 0};
    int r = 0;
    for (size_t i = 0; r == 0 && i < segments->count; i++) {
        const struct segment *segment = &segments->at[i];
        r = reader_open(&window->reader, segment->file, err);
        for (uint64_t done = 0; r == 0 && done < segment->size; done += CHUNK) {
            uint64_t size = MIN(segment->size - done, CHUNK);
            chunk.begin = segment->stream_offset + done;
            r = reader_read(&window->reader, segment->file, segment->file_offset + done, chunk.data,
                            size, err);
            if (r == 0)
                regions_walk(regions, chunk.begin, chunk.begin + size, copy_rows, &chunk);
        }
        /* There may be more files than a process can have open. */
        if (r < 0 || i + 1 == segments->count || segment[1].file != segment->file)
            reader_close(&window->reader);
    }
    copy_fence();
    return r;
}

int window_fill(struct window *window, const struct output_file *file, uint64_t begin, uint64_t end,
                struct error *err) {
    const struct output *output = window->output;
    if (begin < file->header.count)
        memcpy(window->data, file->header.at + begin, MIN(end, file->header.count) - begin);
    struct target target = {0};
    struct rank_load load = {.wanted = &target.layout,
                             .options.as_stored = !output->export->options->dtype};
    struct regions regions = {0};
    window->plan = (struct load_plan){0};
    int r = build_target(window, file, begin, end, &target, err);
    if (r == 0 && (r = load_plan_build(&window->plan, output->checkpoint_index, output->source,
                                       &load, 1, err)) < 0)
        error_prefix(err, "%s", output->source->path);
    if (r == 0)
        r = regions_build(&regions, pieces_span(&load.pieces), window->plan.stream_size, locate,
                          &target, err);
    if (r == 0)
        r = read_segments(window, &regions, err);
    regions_free(&regions);
    load_plan_free(&window->plan);
    rank_load_free(&load);
    layout_free(&target.layout);
    vec_free(&target.addresses);
    return r;
}
