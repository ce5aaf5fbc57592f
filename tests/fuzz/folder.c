/* Opens a checkpoint of any format from a store in memory, plans its load, reads it and copies it
 * into tensors. */
#include "common/copy/crc.h"
#include "common/copy/host.h"
#include "common/format/manifest.h"
#include "common/repo/open.h"
#include "common/repo/stream_files.h"
#include "dcp.h"
#include "tests/fuzz/fuzz.h"

#define BYTES_MAX (8 * MIB)

static struct blobs names, contents;

struct file {
    struct object object;
    struct span bytes;
};

static int open_file(struct store *store, const char *name, unsigned flags, struct object **out) {
    (void)flags;
    INSIST(!strchr(name, '/') && strcmp(name, "..") != 0);
    for (size_t i = 0; i < blobs_count(&names); i++) {
        if (strcmp(listed_name(&names, i), name) != 0)
            continue;
        struct file *file = malloc(sizeof *file);
        INSIST(file);
        *file = (struct file){{store, {blobs_get(&contents, i).size, 0}}, blobs_get(&contents, i)};
        *out = &file->object;
        return 0;
    }
    return -ENOENT;
}

static int read_file(struct object *object, void *data, size_t size, uint64_t offset) {
    struct span bytes = CONTAINER_OF(object, struct file, object)->bytes;
    if (offset > bytes.size || size > bytes.size - offset)
        return -ENODATA;
    if (size)
        memcpy(data, bytes.data + offset, size);
    return 0;
}

static void close_file(struct object *object) {
    free(CONTAINER_OF(object, struct file, object));
}

static int list(struct store *store, struct blobs *out) {
    (void)store;
    for (size_t i = 0; i < blobs_count(&names); i++)
        INSIST(blobs_add(out, blobs_get(&names, i)));
    return 0;
}

static const struct store_ops ops = {
    .open = open_file, .read = read_file, .close = close_file, .list = list};
static struct store folder = {&ops, 1, (char *)"folder", 0};

static void add_file(struct span name, struct span bytes) {
    if (!name.size || memchr(name.data, '/', name.size) || memchr(name.data, '\0', name.size))
        return;
    buffer_add(&names.bytes, name.data, name.size);
    INSIST(blobs_add(&names, (struct span){(const uint8_t *)"", 1}) && blobs_add(&contents, bytes));
}

static void add_manifest(struct span input) {
    struct buffer head = {0}, bodies = {0}, file = {0};
    for (struct field field; field_next(&input, &field);) {
        if (field.number == PART_MANIFEST_HEAD)
            buffer_add(&head, field.bytes.data, field.bytes.size);
        if (field.number < PART_FIRST_SECTION)
            continue;
        Pb__Section section = PB__SECTION__INIT, *listed = &section;
        Pb__ManifestHead more = PB__MANIFEST_HEAD__INIT;
        section.kind = PB__SECTION__KIND__TREE + field.number - PART_FIRST_SECTION;
        section.size = field.bytes.size;
        section.checksum = checksum_of(field.bytes);
        more.sections = &listed;
        more.n_sections = 1;
        message_pack(&more, &head);
        buffer_add(&bodies, field.bytes.data, field.bytes.size);
    }
    buffer_print(&file, "DCPDCKPT");
    buffer_add(&file, (uint32_t[]){FORMAT_VERSION, (uint32_t)head.count}, 2 * sizeof(uint32_t));
    buffer_add(&file, head.at, head.count);
    buffer_add(&file, (uint32_t[]){checksum_of(buffer_span(&file))}, sizeof(uint32_t));
    buffer_add(&file, bodies.at, bodies.count);
    if (bodies.count)
        add_file(span_of(MANIFEST_NAME), buffer_span(&file));
    buffer_free(&head);
    buffer_free(&bodies);
    buffer_free(&file);
}

struct target {
    const struct layout *wanted;
    uint8_t **tensors, *staging;
    int64_t (*strides)[MAX_DIMS];
};

static int locate(void *context, uint64_t shard, struct shard_memory *memory) {
    const struct target *target = context;
    struct box box = layout_box(target->wanted, shard);
    uint64_t stride = 1;
    for (unsigned d = box.dims; d--; stride *= box.extent[d])
        target->strides[shard][d] = (int64_t)stride;
    if (!target->tensors[shard])
        target->tensors[shard] = new_array(layout_shard_bytes(target->wanted, shard), 1);
    *memory = (struct shard_memory){(uintptr_t)target->tensors[shard],
                                    0,
                                    layout_element_size(target->wanted, (uint32_t)shard),
                                    box.dims,
                                    box.extent,
                                    target->strides[shard]};
    return 1;
}

static int copy_rows(void *context, const struct rows *rows) {
    const struct target *target = context;
    host_copy_rows(copy_kernel_best(), rows, target->staging + rows->stream, false);
    return 0;
}

/* Copies even after a wrong checksum, as a rank does that checks its own blocks. */
static void transfer(const struct checkpoint_index *checkpoint_index, const struct load_plan *plan,
                     const struct rank_load *rank) {
    size_t count = rank->wanted->shards.count;
    struct target target = {rank->wanted, new_array(count, sizeof *target.tensors),
                            aligned_alloc(BULK_ALIGNMENT, plan->stream_size),
                            new_array(count, sizeof *target.strides)};
    struct stream_files files;
    struct regions regions = {0};
    struct error err;
    INSIST(target.tensors && target.staging && target.strides &&
           stream_files_init_read(&files, &folder, checkpoint_index, plan));
    if (stream_files_open(&files, &err) == 0) {
        for (size_t i = 0; i < plan->segments.count; i++) {
            const struct segment *segment = &plan->segments.at[i];
            stream_files_move(&files, segment, segment->stream_offset,
                              target.staging + segment->stream_offset, segment->size, &err);
        }
        if (regions_build(&regions, pieces_span(&rank->pieces), plan->stream_size, locate, &target,
                          &err) == 0)
            regions_walk(&regions, 0, plan->stream_size, copy_rows, &target);
    }
    regions_free(&regions);
    stream_files_discard(&files);
    stream_files_free(&files);
    while (count)
        free(target.tensors[--count]);
    free(target.tensors);
    free(target.strides);
    free(target.staging);
}

static void load_all(const struct checkpoint_index *checkpoint_index, unsigned dtype) {
    static const uint64_t origin[MAX_DIMS];
    struct layout wanted = {0};
    vec_u32 leaves = {0};
    struct load_plan plan = {0};
    struct rank_load rank = {.wanted = &wanted};
    struct error err;
    uint64_t bytes = 0;
    int r = match_offer(checkpoint_index, NULL, dtype, &wanted, &leaves, &err);
    for (uint32_t leaf = 0; r == 0 && leaf < wanted.leaves.count; leaf++) {
        bytes += layout_leaf_bytes(&wanted, leaf);
        r = layout_add_shard(&wanted, leaf, 0, origin, layout_shape(&wanted, leaf), &err);
    }
    if (r == 0 && load_plan_build(&plan, checkpoint_index, &folder, &rank, 1, &err) == 0 &&
        plan.stream_size && MAX(plan.stream_size, bytes) <= BYTES_MAX)
        transfer(checkpoint_index, &plan, &rank);
    rank_load_free(&rank);
    load_plan_free(&plan);
    layout_free(&wanted);
    vec_free(&leaves);
}

void fuzz_folder(struct span input) {
    add_manifest(input);
    for (struct field file, name, bytes; field_next(&input, &file);)
        if (file.number == PART_FILE && field_next(&file.bytes, &name) &&
            field_next(&file.bytes, &bytes))
            add_file(name.bytes, bytes.bytes);
    struct checkpoint_index *checkpoint_index;
    struct error err;
    if (checkpoint_open(&folder, NULL, &checkpoint_index, &err) == 0) {
        load_all(checkpoint_index, 0);
        load_all(checkpoint_index, DCP_FLOAT32);
        checkpoint_index_unref(checkpoint_index);
    } else {
        fprintf(stderr, "refused: %s\n", err.message);
    }
    blobs_free(&names);
    blobs_free(&contents);
}
