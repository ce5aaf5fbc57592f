#include "common/source/stock_value.h"

#include "common/source/torch_file.h"
#include "common/state/value.h"

struct splitter {
    struct catalogue *catalogue;
    struct torch_file file;
    struct place place;
    struct buffer *path;
    uint64_t budget; /* a pickle that repeats its parts can stand for far more than its size */
};

enum content {
    CONTENT_PLAIN,
    CONTENT_TENSORS,
    CONTENT_OTHER,
};

static bool has_plain_keys(const struct pickle *pickle, const struct pickle_object *dict) {
    for (uint32_t cell = dict->first; cell; pickle_next(pickle, &cell)) {
        uint32_t key = pickle_next(pickle, &cell);
        enum object_kind kind = pickle_get(pickle, key)->kind;
        if (kind != OBJECT_INT && (kind != OBJECT_TEXT || !is_utf8(pickle_text(pickle, key))))
            return false;
    }
    return true;
}

static enum content content_of(struct splitter *splitter, uint32_t number, unsigned depth) {
    const struct pickle *pickle = &splitter->file.pickle;
    const struct pickle_object *object = pickle_get(pickle, number);
    uint64_t cost = 1 + (uint64_t)object->count;
    if (depth > MAX_DEPTH / 4 || cost > splitter->budget)
        return CONTENT_OTHER;
    splitter->budget -= cost;
    if (object->kind > OBJECT_DICT)
        return torch_file_is_tensor(&splitter->file, number) ? CONTENT_TENSORS : CONTENT_OTHER;
    enum content content = CONTENT_PLAIN;
    for (uint32_t cell = object->first; cell && content != CONTENT_OTHER;) {
        enum content below = content_of(splitter, pickle_next(pickle, &cell), depth + 1);
        content = MAX(content, below);
    }
    bool reachable = object->kind != OBJECT_DICT || has_plain_keys(pickle, object);
    return content == CONTENT_TENSORS && !reachable ? CONTENT_OTHER : content;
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

static int add_leaf(struct splitter *splitter, unsigned type, unsigned dims, const uint64_t *shape,
                    uint32_t object, struct place place, struct error *err) {
    static const uint64_t origin[MAX_DIMS];
    struct catalogue *catalogue = splitter->catalogue;
    struct span path = buffer_span(splitter->path);
    uint32_t leaf = 0;
    int r = splitter->path->failed
                ? error_memory(err)
                : layout_add_leaf(&catalogue->layout, path, type, dims, shape, &leaf, err);
    if (r == 0)
        r = error_set(err, -EBADMSG, "it holds '%s' twice", show_path(path).text);
    if (r > 0)
        r = catalogue_add_shard(catalogue, leaf, (struct box){dims, origin, shape}, place, err);
    if (r == 0 && !vec_push(&catalogue->archives, (struct archive){splitter->file.size, object}))
        r = error_memory(err);
    return r;
}

/* The encoding has been appended to the catalogue's values. */
static int add_value(struct splitter *splitter, struct error *err) {
    struct blobs *values = &splitter->catalogue->values;
    size_t number = blobs_count(values);
    if (!blobs_add(values, (struct span){0}))
        return error_memory(err);
    bool empty = value_is_empty_mapping(blobs_get(values, number));
    return add_leaf(splitter, empty ? LEAF_EMPTY_MAPPING : LEAF_VALUE, 0, NULL, 0,
                    (struct place){splitter->place.file, number}, err);
}

static int split(struct splitter *splitter, uint32_t number, struct error *err) {
    const struct pickle *pickle = &splitter->file.pickle;
    const struct pickle_object *object = pickle_get(pickle, number);
    if (object->kind == OBJECT_CALL) {
        struct torch_tensor tensor;
        int r = torch_file_tensor(&splitter->file, number, &tensor, err);
        return r < 0 ? r
                     : add_leaf(splitter, tensor.dtype, tensor.dims, tensor.shape, number,
                                splitter->place, err);
    }
    bool mapping = object->kind == OBJECT_DICT && object->count && has_plain_keys(pickle, object);
    if (!mapping && content_of(splitter, number, 0) == CONTENT_PLAIN) {
        encode(pickle, number, &splitter->catalogue->values.bytes);
        return add_value(splitter, err);
    }
    int r = 0;
    size_t size = splitter->path->count;
    for (uint32_t cell = object->first, position = 0; r == 0 && cell; position++) {
        struct key key = {object->kind == OBJECT_LIST ? KEY_LIST : KEY_TUPLE, {0}, position};
        if (mapping) {
            uint32_t name = pickle_next(pickle, &cell);
            const struct pickle_object *at = pickle_get(pickle, name);
            key = (struct key){at->kind == OBJECT_INT ? KEY_NUMBER : KEY_NAME,
                               pickle_text(pickle, name), at->integer};
        }
        path_append(splitter->path, &key);
        r = split(splitter, pickle_next(pickle, &cell), err);
        buffer_truncate(splitter->path, size);
    }
    return r;
}

static int add_opaque(struct splitter *splitter, struct error *err) {
    struct buffer archive = {0}, *out = &splitter->catalogue->values.bytes;
    int r = torch_file_read(&splitter->file, &archive, err);
    value_append(out, &(struct value_item){.tag = VALUE_TYPED, .bytes = span_of("torch.save")});
    value_append(out, &(struct value_item){.tag = VALUE_BYTES, .bytes = buffer_span(&archive)});
    buffer_free(&archive);
    return r < 0 ? r : add_value(splitter, err);
}

int stock_add_value(struct catalogue *catalogue, struct store *store, struct buffer *path,
                    struct place place, uint64_t size, struct error *err) {
    struct splitter splitter = {.catalogue = catalogue, .place = place, .path = path};
    int r = torch_file_open(&splitter.file, store, catalogue->files.at[place.file].name,
                            place.offset, size, err);
    if (r == 0) {
        uint32_t top = splitter.file.pickle.top;
        splitter.budget = 64 * (uint64_t)splitter.file.pickled.count;
        bool plain = content_of(&splitter, top, 0) != CONTENT_OTHER;
        splitter.budget = UINT64_MAX;
        r = plain ? split(&splitter, top, err) : add_opaque(&splitter, err);
    }
    torch_file_close(&splitter.file);
    return r;
}
