#include "common/source/huggingface.h"

#include "common/base/hash.h"
#include "common/source/huggingface_files.h"
#include "common/source/safetensors.h"
#include "common/source/torch_file.h"
#include "common/source/torch_value.h"

/* A tensor's shape is known only when every file has been read. */
struct found_tensor {
    unsigned dtype, dims;
    uint32_t file; /* the first file that has the tensor */
    bool sharded;
    size_t shape;
};

struct found_shard {
    uint32_t tensor;
    struct place place;
};

struct scan {
    struct hf_files files;
    uint32_t file; /* the file being read */
    struct intern names;
    VEC(struct found_tensor) tensors;
    vec_u64 shapes;
    struct intern boxes; /* of each shard: its tensor, offset and extent */
    VEC(struct found_shard) shards;
    bool shapes_inferred;
};

static int add_to_stamp(struct store *store, const char *name, struct buffer *identity,
                        uint64_t *changed, struct error *err) {
    struct buffer start = {0};
    struct object_status status = {0};
    int r = source_read(store, name, 4 * KIB, &start, &status, err);
    buffer_add(identity, name, strlen(name));
    buffer_add(identity, &status.size, sizeof status.size);
    buffer_add(identity, start.at, start.count);
    *changed += hash_short((struct span){(const uint8_t *)&status, sizeof status});
    buffer_free(&start);
    return r;
}

int hf_stamp(struct store *store, const char *file, struct checkpoint_stamp *stamp,
             struct error *err) {
    struct hf_files files = {0};
    struct buffer identity = {0};
    struct error no_config;
    stamp->changed = 0;
    int r = hf_files_choose(&files, store, file, err);
    for (size_t i = 0; r == 0 && i < hf_file_count(&files); i++)
        r = add_to_stamp(store, hf_file_name(&files, i), &identity, &stamp->changed, err);
    if (r == 0 && files.index_name)
        r = add_to_stamp(store, files.index_name, &identity, &stamp->changed, err);
    add_to_stamp(store, HF_CONFIG, &identity, &stamp->changed, &no_config);
    stamp->id = checkpoint_id_from(buffer_span(&identity));
    if (r == 0 && identity.failed)
        r = error_memory(err);
    buffer_free(&identity);
    hf_files_free(&files);
    return r;
}

static int note_tensor(struct scan *scan, const struct safetensor *tensor, uint32_t *number,
                       struct error *err) {
    struct box box = tensor->box;
    int added = intern_add(&scan->names, tensor->name, number);
    struct found_tensor first = {tensor->dtype, box.dims, scan->file, tensor->sharded,
                                 scan->shapes.count};
    if (added < 0 || (added && (!vec_push(&scan->tensors, first) ||
                                !vec_append(&scan->shapes, box.extent, (size_t)box.dims))))
        return error_memory(err);
    const struct found_tensor *known = &scan->tensors.at[*number];
    if (!added && (!known->sharded || !tensor->sharded || known->dtype != tensor->dtype ||
                   known->dims != box.dims))
        return error_set(err, -EEXIST,
                         "'%s' is also in %s, and they are no shards of one tensor; remove the "
                         "stale file, or give the path of the file or index to load",
                         show_text(tensor->name).text,
                         show_text(span_of(hf_file_name(&scan->files, known->file))).text);
    uint64_t *shape = scan->shapes.at + known->shape;
    for (unsigned d = 0; d < box.dims; d++)
        shape[d] = MAX(shape[d], box.offset[d] + box.extent[d]);
    return 0;
}

/* PyTorch's writer records each shard's offset, but neither the tensor's shape nor the number of
 * ranks. It marks whole tensors as shards too, so only a file's name or an offset tells that
 * several ranks have written. */
static bool is_of_a_distributed_save(const struct scan *scan, const struct safetensor *tensor) {
    bool distributed = tensor->sharded && hf_is_rank_file(hf_file_name(&scan->files, scan->file));
    for (unsigned d = 0; d < tensor->box.dims; d++)
        distributed |= tensor->box.offset[d] != 0;
    return distributed;
}

static int note(void *context, const struct safetensor *tensor, struct error *err) {
    struct scan *scan = context;
    const char *listed =
        json_string_value(json_object_get(scan->files.weight_map, (const char *)tensor->name.data));
    /* Skip a tensor that the index puts in another file, unless it is sharded: an index can name
     * only one of a sharded tensor's files. */
    if (listed && !tensor->sharded && strcmp(listed, hf_file_name(&scan->files, scan->file)) != 0)
        return 0;

    uint32_t number;
    int r = note_tensor(scan, tensor, &number, err);
    if (r < 0)
        return r;
    scan->shapes_inferred |= is_of_a_distributed_save(scan, tensor);
    size_t dims = tensor->box.dims;
    uint64_t key[1 + 2 * MAX_DIMS] = {number};
    memcpy(key + 1, tensor->box.offset, dims * sizeof *key);
    memcpy(key + 1 + dims, tensor->box.extent, dims * sizeof *key);
    /* Replicas are dropped. */
    r = intern_add(&scan->boxes, (struct span){(const uint8_t *)key, (1 + 2 * dims) * sizeof *key},
                   NULL);
    struct found_shard shard = {number, {scan->file, tensor->offset}};
    return r < 0 || (r && !vec_push(&scan->shards, shard)) ? error_memory(err) : 0;
}

static int check_index(const struct scan *scan, struct store *store, struct error *err) {
    const char *tensor;
    json_t *file;
    json_object_foreach(scan->files.weight_map, tensor, file) {
        if (intern_find(&scan->names, span_of(tensor)) != NO_INDEX)
            continue;
        error_format(err, -EBADMSG, 0,
                     "it puts '%s' in %s, but that tensor is missing there; the files are of "
                     "different versions, so download or copy them again",
                     show_text(span_of(tensor)).text,
                     show_text(span_of(json_string_value(file))).text);
        return source_prefix_error(store, scan->files.index_name, err);
    }
    return 0;
}

static int fill(const struct scan *scan, struct checkpoint_index *checkpoint_index,
                struct error *err) {
    struct buffer path = {0};
    int r = 0;
    for (size_t i = 0; r >= 0 && i < scan->tensors.count; i++) {
        const struct found_tensor *tensor = &scan->tensors.at[i];
        uint32_t leaf;
        buffer_truncate(&path, 0);
        path_append(&path, &(struct key){KEY_NAME, blobs_get(&scan->names.keys, i), 0});
        r = path.failed
                ? error_memory(err)
                : layout_add_leaf(&checkpoint_index->layout, buffer_span(&path), tensor->dtype,
                                  tensor->dims, scan->shapes.at + tensor->shape, &leaf, err);
    }
    for (size_t i = 0; r >= 0 && i < scan->shards.count; i++) {
        const struct found_shard *shard = &scan->shards.at[i];
        struct span bytes = blobs_get(&scan->boxes.keys, i);
        unsigned dims = scan->tensors.at[shard->tensor].dims;
        uint64_t key[1 + 2 * MAX_DIMS];
        memcpy(key, bytes.data, bytes.size);
        r = checkpoint_index_add_shard(checkpoint_index, shard->tensor,
                                       (struct box){dims, key + 1, key + 1 + dims}, shard->place,
                                       err);
    }
    buffer_free(&path);
    return MIN(r, 0);
}

static int read_scale_block(struct store *store, uint64_t *block, struct error *err) {
    json_t *config;
    int r = json_read_file(store, HF_CONFIG, &config, err);
    if (r < 0)
        return r == -ENOENT ? 0 : r;
    const json_t *settings = json_object_get(config, "quantization_config");
    if (!settings)
        settings = json_object_get(json_object_get(config, "text_config"), "quantization_config");
    const json_t *sizes = json_object_get(settings, "weight_block_size");
    for (size_t i = 0; r == 0 && sizes && !json_is_null(sizes) && i < 2; i++) {
        double size =
            json_number_value(json_array_size(sizes) == 2 ? json_array_get(sizes, i) : sizes);
        block[i] = size >= 1 && size <= UINT32_MAX ? (uint64_t)size : 0;
        if (!block[i] || (double)block[i] != size) {
            error_format(err, -EBADMSG, 0, "its weight_block_size must be two positive integers");
            r = source_prefix_error(store, HF_CONFIG, err);
        }
    }
    json_decref(config);
    return r;
}

static int read_safetensors(struct scan *scan, struct store *store,
                            struct checkpoint_index *checkpoint_index, struct error *err) {
    int r = 0;
    for (; r == 0 && scan->file < hf_file_count(&scan->files); scan->file++) {
        const char *name = hf_file_name(&scan->files, scan->file);
        uint64_t size;
        r = safetensors_read(store, name, &size, note, scan, err);
        if (r == 0)
            r = checkpoint_index_add_file(checkpoint_index, span_of(name), size, err);
    }
    if (r == 0)
        r = check_index(scan, store, err);
    if (r == 0 && (r = fill(scan, checkpoint_index, err)) < 0)
        error_prefix(err, "%s", store->path);
    checkpoint_index->shapes_inferred = scan->shapes_inferred;
    return r;
}

static int read_torch_files(const struct hf_files *files, struct store *store,
                            struct checkpoint_index *checkpoint_index, struct error *err) {
    checkpoint_index->kind = SOURCE_TORCH_SAVE;
    checkpoint_index->locate = torch_locate;
    int r = 0;
    for (size_t i = 0; r == 0 && i < hf_file_count(files); i++)
        r = torch_add_file(checkpoint_index, store, hf_file_name(files, i), err);
    return r;
}

static bool may_have_scales(const struct checkpoint_index *checkpoint_index) {
    const struct layout *layout = &checkpoint_index->layout;
    for (uint32_t leaf = 0; leaf < layout->leaves.count; leaf++) {
        struct span path = layout_path(layout, leaf);
        if (memmem(path.data, path.size, "_scale_inv", strlen("_scale_inv")) ||
            dtype_is_fp8(layout->leaves.at[leaf].type))
            return true;
    }
    return false;
}

int hf_read(struct store *store, const char *file, struct checkpoint_index *checkpoint_index,
            struct error *err) {
    struct scan scan = {0};
    struct buffer start = {0};
    int r = hf_files_choose(&scan.files, store, file, err);
    if (r == 0 && hf_file_count(&scan.files))
        r = source_read(store, hf_file_name(&scan.files, 0), TORCH_FILE_START, &start, NULL, err);
    if (r == 0)
        r = torch_file_begins(buffer_span(&start))
                ? read_torch_files(&scan.files, store, checkpoint_index, err)
                : read_safetensors(&scan, store, checkpoint_index, err);
    if (r == 0 && may_have_scales(checkpoint_index))
        r = read_scale_block(store, checkpoint_index->scale_block, err);

    buffer_free(&start);
    hf_files_free(&scan.files);
    intern_free(&scan.names);
    intern_free(&scan.boxes);
    vec_free(&scan.tensors);
    vec_free(&scan.shapes);
    vec_free(&scan.shards);
    return r;
}
