#include "common/format/shard_file.h"

#include "common/format/header.h"

static void build_header(struct buffer *out, const struct planned_shards *plan,
                         const uint32_t *shards, size_t count) {
    const struct layout *layout = plan->layout;
    struct buffer entries = {0}, dotted = {0};
    header_begin(out);
    buffer_print(out, SHARD_FILE_MARK "\"1\",\"format\":\"pt\",\"DCP_VERSION\":\"1.0\","
                                      "\"DCP_SHARDING_INFO\":\"{");
    for (size_t i = 0; i < count; i++) {
        uint32_t leaf = layout->shards.at[shards[i]].leaf;
        struct span name = plan->names[leaf];
        if (!name.data) {
            buffer_truncate(&dotted, 0);
            path_dotted(layout_path(layout, leaf), &dotted);
            name = buffer_span(&dotted);
        }
        struct box box = layout_box(layout, shards[i]);
        buffer_add(out, ",", i > 0);
        header_add_string(out, name, true);
        buffer_print(out, ":{\\\"saved_offsets\\\":");
        header_add_numbers(out, box.offset, box.dims);
        buffer_add(out, "}", 1);

        /* The one stored shard of an empty tensor stands for all of it. */
        header_add_tensor(&entries, name, layout->leaves.at[leaf].type, box.dims,
                          box_volume(box) ? box.extent : layout_shape(layout, leaf),
                          plan->offsets[shards[i]]);
    }
    buffer_print(out, "}\"}");
    buffer_add(out, entries.at, entries.count);
    out->failed |= entries.failed || dotted.failed;
    header_end(out);
    buffer_free(&entries);
    buffer_free(&dotted);
}

static bool add_file(struct rank_files *out, const struct planned_shards *plan,
                     const uint32_t *shards, size_t count, size_t first_shard) {
    if (!vec_push(&out->files, (struct shard_file){.slot = plan->slots[shards[0]]}))
        return false;
    struct shard_file *file = vec_last(&out->files);
    if (slot_is_safetensors(file->slot))
        build_header(&file->header, plan, shards, count);
    file->size = file->header.count;
    for (size_t i = 0; i < count; i++) {
        uint64_t bytes = layout_shard_bytes(plan->layout, shards[i]);
        uint64_t offset = file->header.count + plan->offsets[shards[i]];
        uint64_t piece[PIECE_HEAD_WORDS] = {shards[i] - first_shard, out->stream_size + offset, 0};
        if (bytes && !vec_append(&out->pieces, piece, COUNT_OF(piece)))
            return false;
        file->size = MAX(file->size, offset + bytes);
    }
    struct segment segment = {(uint32_t)out->files.count - 1, 0, out->stream_size, file->size};
    out->stream_size += round_up(file->size, BLOCK_SIZE_DEFAULT);
    return !file->header.failed && vec_push(&out->segments, segment);
}

static int compare_places(const void *left, const void *right, void *context) {
    const struct planned_shards *plan = context;
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    if (plan->slots[a] != plan->slots[b])
        return COMPARE(plan->slots[a], plan->slots[b]);
    return plan->offsets[a] != plan->offsets[b] ? COMPARE(plan->offsets[a], plan->offsets[b])
                                                : COMPARE(a, b);
}

static bool slot_suits(const struct planned_shards *plan, size_t shard) {
    const struct layout *layout = plan->layout;
    unsigned type = layout->leaves.at[layout->shards.at[shard].leaf].type;
    return dtype_get(type) &&
           (dtype_is_portable(type) || !slot_is_safetensors(plan->slots[shard])) &&
           plan->offsets[shard] < (uint64_t)1 << 56;
}

int rank_files_build(struct rank_files *out, const struct planned_shards *plan, size_t begin,
                     size_t end, struct error *err) {
    uint32_t *shards = new_array(end - begin, sizeof *shards);
    if (!shards)
        return error_memory(err);
    int r = 0;
    size_t count = 0;
    for (size_t shard = begin; shard < end; shard++) {
        if (plan->slots[shard] >= SLOT_MANIFEST)
            continue;
        shards[count++] = (uint32_t)shard;
        if (!slot_suits(plan, shard))
            r = error_set(err, -EBADMSG, "the coordinator's plan does not fit this node's layout");
    }
    qsort_r(shards, count, sizeof *shards, compare_places, (void *)plan);
    for (size_t first = 0, next; r == 0 && first < count; first = next) {
        for (next = first; next < count && plan->slots[shards[next]] == plan->slots[shards[first]];)
            next++;
        if (!add_file(out, plan, shards + first, next - first, begin))
            r = error_memory(err);
    }
    free(shards);
    return r;
}

void rank_files_free(struct rank_files *files) {
    for (size_t i = 0; i < files->files.count; i++)
        buffer_free(&files->files.at[i].header);
    vec_free(&files->files);
    vec_free(&files->segments);
    vec_free(&files->pieces);
}
