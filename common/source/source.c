#include "common/source/source.h"

#include "common/format/manifest.h"
#include "common/source/hub.h"
#include "common/source/native.h"
#include "common/source/stock.h"

/* Foreign files have no checksums, so their blocks only set how finely they are read. */
#define FOREIGN_BLOCK (64 * KIB)

/* Returns a source_kind. A file that is there but cannot be read counts, so that its reader says
 * why.
 */
static int find_kind(struct store *store, const char *file, struct error *err) {
    if (file && strcmp(file, MANIFEST_NAME) == 0)
        return SOURCE_NATIVE;
    if (file && strcmp(file, STOCK_METADATA) != 0)
        return SOURCE_SAFETENSORS;
    struct object_status manifest = {0}, metadata = {0};
    int kind = native_find_marker(store, &metadata);
    bool stock = kind != -ENOENT && kind != METADATA_MARKER;
    if (file)
        return stock ? SOURCE_STOCK : SOURCE_NATIVE;
    struct buffer nothing = {0};
    bool native = store_read(store, MANIFEST_NAME, 0, &nothing, &manifest) != -ENOENT;
    buffer_free(&nothing);
    if (native && kind < 0 && kind != -ENOENT)
        return error_system(err, kind, "reading %s/" STOCK_METADATA, store->path);
    if (native && stock && manifest.modified_ns && metadata.modified_ns > manifest.modified_ns)
        return error_set(err, -EEXIST,
                         "%s holds a checkpoint of dcpd's and a later one of PyTorch's; give the "
                         "path of its " MANIFEST_NAME " or its " STOCK_METADATA,
                         store->path);
    return native ? SOURCE_NATIVE : stock ? SOURCE_STOCK : SOURCE_SAFETENSORS;
}

static int stamp_as(int kind, struct store *store, const char *file, struct checkpoint_stamp *stamp,
                    struct error *err) {
    return kind < 0                ? kind
           : kind == SOURCE_NATIVE ? native_stamp(store, stamp, err)
           : kind == SOURCE_STOCK  ? stock_stamp(store, stamp, err)
                                   : hub_stamp(store, file, stamp, err);
}

int source_stamp(struct store *store, const char *file, struct checkpoint_stamp *stamp,
                 struct error *err) {
    return stamp_as(find_kind(store, file, err), store, file, stamp, err);
}

int source_open(struct store *store, const char *file, struct checkpoint_index **out,
                struct error *err) {
    int kind = find_kind(store, file, err);
    if (kind == SOURCE_NATIVE)
        return native_open(store, out, err);
    struct checkpoint_stamp stamp;
    int r = stamp_as(kind, store, file, &stamp, err);
    if (r < 0)
        return r;
    struct checkpoint_index *checkpoint_index = checkpoint_index_new();
    if (!checkpoint_index)
        return error_memory(err);
    checkpoint_index->id = stamp.id;
    checkpoint_index->kind = (enum source_kind)kind;
    checkpoint_index->block_size = FOREIGN_BLOCK;
    r = kind == SOURCE_STOCK ? stock_read(store, checkpoint_index, err)
                             : hub_read(store, file, checkpoint_index, err);
    if (r == 0 && (r = checkpoint_index_finish(checkpoint_index, err)) < 0)
        error_prefix(err, "%s", store->path);
    if (r < 0)
        checkpoint_index_unref(checkpoint_index);
    else
        *out = checkpoint_index;
    return r;
}
