#include "common/source/torch_value.h"

#include "common/source/files.h"
#include "common/source/torch_part.h"
#include "common/tensor/value.h"

#define MOST_NESTED (MAX_DEPTH / 4)

struct splitter {
    struct checkpoint_index *checkpoint_index;
    struct torch_file file;
    struct place place; /* of the archive */
    struct buffer *path;
    uint64_t
        budget; /* limits the work, since a pickle that repeats its parts can expand enormously */
};

/* What an object has in it, at any depth. Without either flag it is a plain value. */
enum content {
    HAS_TENSORS = 1, /* that a key path can reach */
    HAS_OTHERS = 2,
};

static bool has_plain_keys(const struct pickle *pickle, uint32_t dict) {
    for (uint32_t cell = pickle_entries(pickle, dict); cell; pickle_next(pickle, &cell)) {
        uint32_t key = pickle_next(pickle, &cell);
        enum object_kind kind = pickle_get(pickle, key)->kind;
        if (kind != OBJECT_INT && (kind != OBJECT_TEXT || !is_utf8(pickle_text(pickle, key))))
            return false;
    }
    return true;
}

static unsigned content_of(struct splitter *splitter, uint32_t number, unsigned depth) {
    const struct pickle *pickle = &splitter->file.pickle;
    const struct pickle_object *object = pickle_get(pickle, number);
    uint64_t cost = 1 + (uint64_t)object->count;
    if (!number || depth > MOST_NESTED || cost > splitter->budget)
        return HAS_OTHERS;
    splitter->budget -= cost;
    bool ordered = pickle_calls(pickle, number, "OrderedDict");
    if (object->kind > OBJECT_DICT && !ordered)
        return torch_file_is_tensor(&splitter->file, number) ? HAS_TENSORS : HAS_OTHERS;
    unsigned content = ordered ? HAS_OTHERS : 0;
    for (uint32_t cell = ordered ? pickle_entries(pickle, number) : object->first; cell;)
        content |= content_of(splitter, pickle_next(pickle, &cell), depth + 1);
    return content & HAS_TENSORS && !has_plain_keys(pickle, number) ? HAS_OTHERS : content;
}

static void encode(const struct pickle *pickle, uint32_t number, struct buffer *out) {
    static const enum value_tag tags[] = {
        [OBJECT_NONE] = VALUE_NONE,   [OBJECT_BOOL] = VALUE_FALSE,  [OBJECT_INT] = VALUE_INT,
        [OBJECT_REAL] = VALUE_FLOAT,  [OBJECT_TEXT] = VALUE_STRING, [OBJECT_BYTES] = VALUE_BYTES,
        [OBJECT_TUPLE] = VALUE_TUPLE, [OBJECT_LIST] = VALUE_LIST,   [OBJECT_DICT] = VALUE_MAPPING,
    };
    const struct pickle_object *object = pickle_get(pickle, number);
    struct value_item item = {.tag = tags[object->kind], .integer = object->integer};
    if (object->kind == OBJECT_BOOL && object->integer)
        item.tag = VALUE_TRUE;
    else if (object->kind == OBJECT_TEXT || object->kind == OBJECT_BYTES)
        item.bytes = (struct span){object->bytes, object->count};
    else if (object->kind >= OBJECT_TUPLE)
        item.count = object->kind == OBJECT_DICT ? object->count / 2 : object->count;
    value_append(out, &item);
    for (uint32_t cell = object->first; cell;)
        encode(pickle, pickle_next(pickle, &cell), out);
}

static int add_leaf(struct checkpoint_index *checkpoint_index, const struct buffer *path,
                    unsigned type, struct box box, struct place place, struct archive archive,
                    struct error *err) {
    uint32_t leaf = 0;
    int r = path->failed ? error_memory(err)
                         : layout_add_leaf(&checkpoint_index->layout, buffer_span(path), type,
                                           box.dims, box.extent, &leaf, err);
    if (r == 0)
        r = error_set(err, -EBADMSG, "it holds '%s' twice", show_path(buffer_span(path)).text);
    /* An unreadable entry has no file that would tell its writer. */
    if (r > 0 && place.file == NO_INDEX)
        r = vec_push(&checkpoint_index->places, place)
                ? layout_add_shard(&checkpoint_index->layout, leaf, 0, box.offset, box.extent, err)
                : error_memory(err);
    else if (r > 0)
        r = checkpoint_index_add_shard(checkpoint_index, leaf, box, place, err);
    return r == 0 && !vec_push(&checkpoint_index->archives, archive) ? error_memory(err) : r;
}

/* The caller has appended the value's encoding to the bytes of the checkpoint index's values. */
static int add_value(struct checkpoint_index *checkpoint_index, const struct buffer *path,
                     uint32_t file, struct error *err) {
    size_t number = blobs_count(&checkpoint_index->values);
    if (!blobs_add(&checkpoint_index->values, (struct span){0}))
        return error_memory(err);
    bool empty = value_is_empty_mapping(blobs_get(&checkpoint_index->values, number));
    return add_leaf(checkpoint_index, path, empty ? LEAF_EMPTY_MAPPING : LEAF_VALUE,
                    (struct box){0}, (struct place){file, number}, (struct archive){0}, err);
}

static int add_typed(struct checkpoint_index *checkpoint_index, const struct buffer *path,
                     uint32_t file, const char *type, struct span bytes, struct error *err) {
    struct buffer *out = &checkpoint_index->values.bytes;
    value_append(out, &(struct value_item){.tag = VALUE_TYPED, .bytes = span_of(type)});
    value_append(out, &(struct value_item){.tag = VALUE_BYTES, .bytes = bytes});
    return add_value(checkpoint_index, path, file, err);
}

int torch_add_unreadable(struct checkpoint_index *checkpoint_index, const struct buffer *path,
                         const char *cause, struct error *err) {
    return add_typed(checkpoint_index, path, NO_INDEX, TYPE_UNREADABLE, span_of(cause), err);
}

/* A row-major tensor gets the place of its elements. Any other tensor gets that of its archive,
 * which a load reads again to locate it. */
static int add_tensor(struct splitter *splitter, uint32_t number, struct error *err) {
    static const uint64_t origin[MAX_DIMS];
    struct torch_tensor tensor;
    int r = torch_file_tensor(&splitter->file, number, &tensor, err);
    if (r < 0)
        return r;
    uint64_t strides[MAX_DIMS];
    strides_of(tensor.shape, tensor.dims, strides);
    bool dense = true;
    for (unsigned d = 0; d < tensor.dims; d++)
        dense &= tensor.shape[d] < 2 || tensor.strides[d] == strides[d];
    struct place place = {splitter->place.file, dense ? tensor.offset : splitter->place.offset};
    return add_leaf(splitter->checkpoint_index, splitter->path, tensor.dtype,
                    (struct box){tensor.dims, origin, tensor.shape}, place,
                    (struct archive){dense ? 0 : splitter->file.size, number}, err);
}

/* Adds an object as an archive of its own. If `number` is 0, it adds the whole archive
 * unchanged. */
static int add_archive(struct splitter *splitter, uint32_t number, struct error *err) {
    const struct torch_file *file = &splitter->file;
    struct buffer archive = {0};
    int r = number ? torch_part_write(file, number, &archive, err)
                   : torch_file_read(file, (struct record){0, file->size}, &archive, err);
    if (r == 0)
        r = add_typed(splitter->checkpoint_index, splitter->path, splitter->place.file,
                      TYPE_ARCHIVE, buffer_span(&archive), err);
    else if (r == -ENOTSUP)
        r = torch_add_unreadable(splitter->checkpoint_index, splitter->path, err->message, err);
    buffer_free(&archive);
    return r;
}

static int split(struct splitter *splitter, uint32_t number, unsigned depth, struct error *err);

static int split_items(struct splitter *splitter, uint32_t number, unsigned depth,
                       struct error *err) {
    const struct pickle *pickle = &splitter->file.pickle;
    const struct pickle_object *object = pickle_get(pickle, number);
    bool mapping = object->kind != OBJECT_LIST && object->kind != OBJECT_TUPLE;
    size_t size = splitter->path->count;
    int r = 0;
    for (uint32_t cell = mapping ? pickle_entries(pickle, number) : object->first, position = 0;
         r == 0 && cell; position++) {
        struct key key = {object->kind == OBJECT_LIST ? KEY_LIST : KEY_TUPLE, {0}, position};
        if (mapping) {
            uint32_t name = pickle_next(pickle, &cell);
            const struct pickle_object *at = pickle_get(pickle, name);
            key = (struct key){at->kind == OBJECT_INT ? KEY_NUMBER : KEY_NAME,
                               pickle_text(pickle, name), at->integer};
        }
        path_append(splitter->path, &key);
        r = split(splitter, pickle_next(pickle, &cell), depth + 1, err);
        buffer_truncate(splitter->path, size);
    }
    return r;
}

static int split(struct splitter *splitter, uint32_t number, unsigned depth, struct error *err) {
    const struct pickle *pickle = &splitter->file.pickle;
    const struct pickle_object *object = pickle_get(pickle, number);
    unsigned content = content_of(splitter, number, depth);
    if (1 + (uint64_t)object->count > splitter->budget)
        return error_set(
            err, -EBADMSG,
            "it contains itself, or repeats its parts too often; load it with PyTorch");
    if (torch_file_is_tensor(&splitter->file, number))
        return add_tensor(splitter, number, err);
    bool is_dict = object->kind == OBJECT_DICT && object->count && has_plain_keys(pickle, number);
    if (content & HAS_TENSORS || (is_dict && depth < MOST_NESTED))
        return split_items(splitter, number, depth, err);
    if (content)
        return add_archive(splitter, number, err);
    encode(pickle, number, &splitter->checkpoint_index->values.bytes);
    return add_value(splitter->checkpoint_index, splitter->path, splitter->place.file, err);
}

int torch_add_value(struct checkpoint_index *checkpoint_index, struct store *store,
                    struct buffer *path, struct place place, uint64_t size, struct error *err) {
    struct splitter splitter = {.checkpoint_index = checkpoint_index, .place = place, .path = path};
    int r = torch_file_open(&splitter.file, store, checkpoint_index->files.at[place.file].name,
                            place.offset, size, err);
    if (r == 0) {
        uint32_t top = splitter.file.pickle.top;
        splitter.budget = 64 * (uint64_t)splitter.file.pickled.count;
        bool plain = !(content_of(&splitter, top, 0) & HAS_OTHERS);
        splitter.budget = UINT64_MAX;
        r = plain ? split(&splitter, top, 0, err) : add_archive(&splitter, 0, err);
    }
    torch_file_close(&splitter.file);
    return r;
}

int torch_add_file(struct checkpoint_index *checkpoint_index, struct store *store, const char *name,
                   struct error *err) {
    struct buffer path = {0};
    struct splitter splitter = {.checkpoint_index = checkpoint_index,
                                .place.file = (uint32_t)checkpoint_index->files.count,
                                .path = &path};
    const struct pickle *pickle = &splitter.file.pickle;
    int r = torch_file_open(&splitter.file, store, name, 0, TO_THE_END, err);
    if (r == 0 && (!pickle_entries(pickle, pickle->top) || !has_plain_keys(pickle, pickle->top)))
        r = error_set(err, -ENOTSUP,
                      "it holds no dict with names or numbers as its keys; load it with PyTorch, "
                      "and save a dict such as a state_dict()");
    if (r == 0)
        r = checkpoint_index_add_file(checkpoint_index, span_of(name), splitter.file.size, err);
    /* The budget is large because each level of the split examines everything below it. */
    splitter.budget = MIB + 256 * (uint64_t)pickle->size;
    if (r == 0)
        r = split_items(&splitter, pickle->top, 0, err);
    torch_file_close(&splitter.file);
    buffer_free(&path);
    return r < 0 ? source_prefix_error(store, name, err) : 0;
}

/* The metadata of a torch DCP checkpoint does not say where in its archive a shard's bytes are, or
 * in what order. Looking only when a shard is wanted spares each node a read of every other node's
 * shards. */
int torch_locate(const struct checkpoint_index *checkpoint_index, struct store *store,
                 uint32_t shard, uint64_t *offset, uint64_t *strides, struct error *err) {
    const struct place *place = &checkpoint_index->places.at[shard];
    const struct archive *archive = &checkpoint_index->archives.at[shard];
    const char *name = checkpoint_index->files.at[place->file].name;
    uint32_t leaf = checkpoint_index->layout.shards.at[shard].leaf;
    struct box box = layout_box(&checkpoint_index->layout, shard);
    if (!archive->size) {
        *offset = place->offset;
        strides_of(box.extent, box.dims, strides);
        return 0;
    }

    struct torch_file file;
    struct torch_tensor tensor = {0};
    uint64_t size = checkpoint_index->kind == SOURCE_TORCH_DCP ? archive->size : TO_THE_END;
    int r = torch_file_open(&file, store, name, place->offset, size, err);
    if (r == 0) {
        uint32_t object =
            archive->object ? archive->object : torch_file_unwrap(&file, file.pickle.top);
        r = torch_file_tensor(&file, object < file.pickle.objects.count ? object : 0, &tensor, err);
    }
    torch_file_close(&file);
    if (r == 0 &&
        (tensor.dtype != checkpoint_index->layout.leaves.at[leaf].type || tensor.dims != box.dims ||
         memcmp(tensor.shape, box.extent, box.dims * sizeof *box.extent) != 0))
        r = error_set(err, -EBADMSG,
                      "it is stored with another dtype or shape than is listed for it; if it is a "
                      "tensor subclass, load it into one, and otherwise use another checkpoint");
    if (r < 0) {
        error_prefix(err, "%s: '%s'", show_text(span_of(name)).text,
                     show_name(&checkpoint_index->layout, leaf).text);
        return r;
    }
    *offset = tensor.offset;
    memcpy(strides, tensor.strides, box.dims * sizeof *strides);
    return 0;
}

int torch_check_leaf(const struct checkpoint_index *checkpoint_index, uint32_t leaf,
                     bool needed_as_tensor, struct error *err) {
    if (checkpoint_index->kind == SOURCE_NATIVE ||
        !layout_is_value(&checkpoint_index->layout, leaf))
        return 0;
    struct span rest = checkpoint_index_value(checkpoint_index, leaf);
    struct value_item type, content;
    if (!value_next(&rest, &type) || type.tag != VALUE_TYPED || !value_next(&rest, &content))
        return 0;
    if (span_equal(type.bytes, span_of(TYPE_UNREADABLE)))
        return error_set(err, -ENOTSUP, "cannot load '%s': %.*s",
                         show_name(&checkpoint_index->layout, leaf).text, (int)content.bytes.size,
                         (const char *)content.bytes.data);
    if (needed_as_tensor && torch_part_is_tensor(content.bytes))
        return error_set(err, -ENOTSUP,
                         "'%s' is a sparse, quantized or expanded tensor, or a subclass, which "
                         "only dcpd.read() builds; read it so, or leave it out",
                         show_name(&checkpoint_index->layout, leaf).text);
    return 0;
}
