#include "common/source/torch_dcp.h"

#include "common/source/torch_file.h"
#include "common/source/torch_value.h"

#define METADATA_MAX (4 * GIB)
#define ARCHIVE_END_MAX ((uint64_t)1 << 62)

/* One of the metadata's dicts, indexed by a key in bytes. */
struct table {
    struct intern keys;
    vec_u32 objects;
};

struct importer {
    struct store *store;
    struct checkpoint_index *checkpoint_index;
    struct pickle pickle;
    struct table stored; /* by name and offset */
    struct table paths;  /* by name */
    struct intern files;
    struct buffer key, path;
};

int torch_dcp_stamp(struct store *store, struct checkpoint_stamp *stamp, struct error *err) {
    /* The end of .metadata identifies the checkpoint, since each save writes an id of its own
     * there. */
    uint8_t tail[4 * KIB];
    struct object *object = NULL;
    int r = store_open(store, TORCH_DCP_METADATA, READ_CURRENT, &object);
    struct object_status status = r == 0 ? object->status : (struct object_status){0};
    size_t size = MIN(status.size, sizeof tail);
    if (r == 0)
        r = object_read(object, tail, size, status.size - size);
    object_close(object);
    if (r < 0)
        return error_system(err, r, "reading %s/" TORCH_DCP_METADATA, store->path);
    *stamp = (struct checkpoint_stamp){checkpoint_id_from((struct span){tail, size}),
                                       status.size + status.modified_ns};
    return 0;
}

static int malformed(const struct importer *importer, struct span name, struct error *err) {
    error_format(err, -EBADMSG, 0, "it is malformed at '%s'; use another checkpoint",
                 show_text(name).text);
    return source_prefix_error(importer->store, TORCH_DCP_METADATA, err);
}

static bool is_allowed(const struct pickle *pickle, uint32_t global) {
    /* A module that ends in a dot allows the modules below it. A NULL name allows all names of the
     * module. */
    static const char *const allowed[][2] = {
        {"torch.distributed.checkpoint.", NULL},
        {"torch.distributed._shard.", NULL},
        {"torch", NULL},
        {"torch.serialization", "_get_layout"},
        {"collections", "OrderedDict"},
        {"collections", "ChainMap"},
        {"pathlib", NULL},
        {"pathlib.", NULL},
        {"uuid", "UUID"},
    };
    struct span module = pickle_text(pickle, pickle_item(pickle, global, 0));
    for (size_t i = 0; i < COUNT_OF(allowed); i++) {
        struct span listed = span_of(allowed[i][0]);
        if ((span_ends_with(listed, ".") ? span_starts_with : span_equal)(module, listed) &&
            (!allowed[i][1] || span_equal(pickle_name(pickle, global), span_of(allowed[i][1]))))
            return true;
    }
    return false;
}

static int check_globals(const struct pickle *pickle, struct error *err) {
    for (uint32_t object = 0; object < pickle->objects.count; object++)
        if (pickle_get(pickle, object)->kind == OBJECT_GLOBAL && !is_allowed(pickle, object))
            return error_set(err, -EPERM,
                             "it refers to %s.%s, which is no part of PyTorch's metadata; if you "
                             "trust it, load it with PyTorch and save it with dcpd",
                             show_text(pickle_text(pickle, pickle_item(pickle, object, 0))).text,
                             show_text(pickle_name(pickle, object)).text);
    return 0;
}

static struct span key_of(struct importer *importer, struct span name, const uint64_t *offset,
                          unsigned dims) {
    buffer_truncate(&importer->key, 0);
    buffer_add(&importer->key, &dims, sizeof dims);
    buffer_add(&importer->key, offset, dims * sizeof *offset);
    buffer_add(&importer->key, name.data, name.size);
    return buffer_span(&importer->key);
}

static bool table_add(struct table *table, struct span key, uint32_t object) {
    int added = intern_add(&table->keys, key, NULL);
    return added == 0 || (added > 0 && vec_push(&table->objects, object));
}

static uint32_t table_find(const struct table *table, struct span key) {
    uint32_t at = intern_find(&table->keys, key);
    return at == NO_INDEX ? 0 : table->objects.at[at];
}

static bool build_tables(struct importer *importer) {
    const struct pickle *pickle = &importer->pickle;
    bool ok = true;
    for (uint32_t cell =
             pickle_entries(pickle, pickle_attribute(pickle, pickle->top, "storage_data"));
         ok && cell;) {
        uint32_t index = pickle_next(pickle, &cell);
        uint64_t offset[MAX_DIMS];
        unsigned dims;
        if (!pickle_sizes(pickle, pickle_attribute(pickle, index, "offset"), offset, &dims))
            dims = 0;
        struct span name = pickle_text(pickle, pickle_attribute(pickle, index, "fqn"));
        ok = table_add(&importer->stored, key_of(importer, name, offset, dims),
                       pickle_next(pickle, &cell));
    }
    for (uint32_t cell =
             pickle_entries(pickle, pickle_attribute(pickle, pickle->top, "planner_data"));
         ok && cell;) {
        struct span name = pickle_text(pickle, pickle_next(pickle, &cell));
        ok = table_add(&importer->paths, name, pickle_next(pickle, &cell));
    }
    return ok && !importer->key.failed;
}

/* PyTorch records the keys and list positions of each name, unless it was told not to flatten. */
static void build_path(struct importer *importer, struct span name) {
    const struct pickle *pickle = &importer->pickle;
    const struct pickle_object *keys = pickle_get(pickle, table_find(&importer->paths, name));
    buffer_truncate(&importer->path, 0);
    bool noted = keys->kind == OBJECT_TUPLE && keys->count <= MAX_DEPTH;
    for (uint32_t cell = noted ? keys->first : 0; cell;) {
        uint32_t key = pickle_next(pickle, &cell);
        const struct pickle_object *at = pickle_get(pickle, key);
        path_append(&importer->path, &(struct key){at->kind == OBJECT_INT ? KEY_LIST : KEY_NAME,
                                                   pickle_text(pickle, key), at->integer});
    }
    if (!importer->path.count)
        path_append(&importer->path, &(struct key){KEY_NAME, name, 0});
}

static int find_archive(struct importer *importer, struct span name, const uint64_t *offset,
                        unsigned dims, struct place *place, uint64_t *size, struct error *err) {
    const struct pickle *pickle = &importer->pickle;
    uint32_t info = table_find(&importer->stored, key_of(importer, name, offset, dims));
    struct span file = pickle_text(pickle, pickle_attribute(pickle, info, "relative_path"));
    if (!is_plain_name(file) ||
        !pickle_natural(pickle, pickle_attribute(pickle, info, "offset"), &place->offset) ||
        !pickle_natural(pickle, pickle_attribute(pickle, info, "length"), size) ||
        place->offset + *size > ARCHIVE_END_MAX)
        return malformed(importer, name, err);
    uint32_t transform =
        pickle_item(pickle, pickle_attribute(pickle, info, "transform_descriptors"), 0);
    if (transform || !*size)
        return error_set(err, -ENOTSUP,
                         "it was written with %s, which dcpd cannot read; load it with PyTorch and "
                         "save it with dcpd",
                         transform ? show_text(pickle_text(pickle, transform)).text
                                   : "another serialization_format");
    int r = intern_add(&importer->files, file, &place->file);
    if (r != 0 &&
        (r = r < 0 ? error_memory(err)
                   : checkpoint_index_add_file(importer->checkpoint_index, file, 0, err)) < 0)
        return r;
    uint64_t *end = &importer->checkpoint_index->files.at[place->file].size;
    *end = MAX(*end, place->offset + *size);
    return 0;
}

/* If `leaf` is NO_INDEX, this only checks that the chunk can be read. */
static int add_chunk(struct importer *importer, struct span name, uint32_t leaf, unsigned dims,
                     uint32_t chunk, struct error *err) {
    const struct pickle *pickle = &importer->pickle;
    struct checkpoint_index *checkpoint_index = importer->checkpoint_index;
    uint64_t offset[MAX_DIMS], extent[MAX_DIMS];
    unsigned offsets, extents;
    if (!pickle_sizes(pickle, pickle_attribute(pickle, chunk, "offsets"), offset, &offsets) ||
        !pickle_sizes(pickle, pickle_attribute(pickle, chunk, "sizes"), extent, &extents) ||
        offsets != dims || extents != dims)
        return malformed(importer, name, err);
    if (!volume_of(extent, dims))
        return 0;
    struct place place = {0};
    struct archive archive = {0};
    int r = find_archive(importer, name, offset, dims, &place, &archive.size, err);
    if (r < 0 || leaf == NO_INDEX)
        return r;
    if ((r = checkpoint_index_add_shard(checkpoint_index, leaf, (struct box){dims, offset, extent},
                                        place, err)) < 0)
        source_prefix_error(importer->store, TORCH_DCP_METADATA, err);
    return r == 0 && !vec_push(&checkpoint_index->archives, archive) ? error_memory(err) : r;
}

static int add_chunks(struct importer *importer, struct span name, uint32_t leaf, unsigned dims,
                      uint32_t entry, struct error *err) {
    const struct pickle *pickle = &importer->pickle;
    int r = 0;
    for (uint32_t cell = pickle_get(pickle, pickle_attribute(pickle, entry, "chunks"))->first;
         r == 0 && cell;)
        r = add_chunk(importer, name, leaf, dims, pickle_next(pickle, &cell), err);
    return r;
}

static int add_tensor(struct importer *importer, struct span name, uint32_t entry,
                      struct error *err) {
    const struct pickle *pickle = &importer->pickle;
    uint32_t properties = pickle_state(pickle, pickle_attribute(pickle, entry, "properties"));
    uint32_t type = pickle_item(pickle, properties, 0);
    uint32_t size = pickle_attribute(pickle, entry, "size");
    unsigned dtype = torch_dtype(pickle, type), dims;
    uint64_t shape[MAX_DIMS];
    if (!dtype && pickle_name(pickle, type).size)
        return error_set(err, -ENOTSUP,
                         "it is a tensor of %s, which dcpd cannot read; load it with PyTorch",
                         show_text(pickle_name(pickle, type)).text);
    if (pickle_get(pickle, pickle_argument(pickle, size, 0))->count > MAX_DIMS)
        return error_set(err, -ENOTSUP, "it has more than %d dimensions; load it with PyTorch",
                         MAX_DIMS);
    if (!dtype || !pickle_sizes(pickle, size, shape, &dims))
        return malformed(importer, name, err);
    uint32_t leaf;
    int r = add_chunks(importer, name, NO_INDEX, dims, entry, err);
    if (r < 0)
        return r;
    r = layout_add_leaf(&importer->checkpoint_index->layout, buffer_span(&importer->path), dtype,
                        dims, shape, &leaf, err);
    if (r <= 0)
        return r < 0 ? source_prefix_error(importer->store, TORCH_DCP_METADATA, err)
                     : malformed(importer, name, err);
    return add_chunks(importer, name, leaf, dims, entry, err);
}

static int add_value(struct importer *importer, struct span name, struct error *err) {
    struct place place = {0};
    uint64_t size = 0;
    int r = find_archive(importer, name, NULL, 0, &place, &size, err);
    if (r == 0 && (r = torch_add_value(importer->checkpoint_index, importer->store, &importer->path,
                                       place, size, err)) < 0) {
        error_prefix(err, "'%s'", show_text(name).text);
        source_prefix_error(importer->store, importer->checkpoint_index->files.at[place.file].name,
                            err);
    }
    /* -ENOENT would mean that there is no checkpoint, but only one of its files is missing. */
    return r == -ENOENT ? err->code = -ENODATA : r;
}

static int add_entries(struct importer *importer, struct error *err) {
    const struct pickle *pickle = &importer->pickle;
    uint32_t entries = pickle_attribute(pickle, pickle->top, "state_dict_metadata");
    if (!entries)
        return malformed(importer, span_of("state_dict_metadata"), err);
    int r = build_tables(importer) ? 0 : error_memory(err);
    for (uint32_t cell = pickle_entries(pickle, entries); r == 0 && cell;) {
        struct span name = pickle_text(pickle, pickle_next(pickle, &cell));
        uint32_t entry = pickle_next(pickle, &cell);
        build_path(importer, name);
        r = importer->path.failed ? error_memory(err)
            : pickle_calls(pickle, entry, "BytesStorageMetadata")
                ? add_value(importer, name, err)
                : add_tensor(importer, name, entry, err);
        if (r == -ENOTSUP)
            r = torch_add_unreadable(importer->checkpoint_index, &importer->path, err->message,
                                     err);
    }
    return r;
}

int torch_dcp_read(struct store *store, struct checkpoint_index *checkpoint_index,
                   struct error *err) {
    struct importer importer = {.store = store, .checkpoint_index = checkpoint_index};
    struct buffer bytes = {0};
    checkpoint_index->locate = torch_locate;
    int r = source_read_whole(store, TORCH_DCP_METADATA, METADATA_MAX, &bytes, NULL, err);
    if (r == 0 && (pickle_parse(&importer.pickle, buffer_span(&bytes), err) < 0 ||
                   check_globals(&importer.pickle, err) < 0))
        r = source_prefix_error(store, TORCH_DCP_METADATA, err);
    if (r == 0)
        r = add_entries(&importer, err);

    struct table *tables[] = {&importer.stored, &importer.paths};
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        intern_free(&tables[i]->keys);
        vec_free(&tables[i]->objects);
    }
    intern_free(&importer.files);
    buffer_free(&importer.key);
    buffer_free(&importer.path);
    pickle_free(&importer.pickle);
    buffer_free(&bytes);
    return r;
}
