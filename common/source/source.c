#include "common/source/source.h"

#include "common/format/manifest.h"
#include "common/source/huggingface.h"
#include "common/source/native.h"
#include "common/source/torch_dcp.h"

/* Foreign files have no checksums, so their blocks only set how finely they are read. */
#define FOREIGN_BLOCK (64 * KIB)

/* Returns an enum source_kind. A file that exists but cannot be read still decides the kind, so
 * that its reader reports why. */
static int find_kind(struct store *store, const char *file, struct error *err) {
    if (file && strcmp(file, MANIFEST_NAME) == 0)
        return SOURCE_NATIVE;
    if (file && strcmp(file, TORCH_DCP_METADATA) != 0)
        return SOURCE_SAFETENSORS;
    struct object_status manifest = {0}, metadata = {0};
    int kind = native_find_marker(store, &metadata);
    bool torch_dcp = kind != -ENOENT && kind != METADATA_MARKER;
    if (file)
        return torch_dcp ? SOURCE_TORCH_DCP : SOURCE_NATIVE;
    struct buffer nothing = {0};
    bool native = store_read(store, MANIFEST_NAME, 0, &nothing, &manifest) != -ENOENT;
    buffer_free(&nothing);
    if (native && kind < 0 && kind != -ENOENT)
        return error_system(err, kind, "reading %s/" TORCH_DCP_METADATA, store->path);
    if (native && torch_dcp && manifest.modified_ns && metadata.modified_ns > manifest.modified_ns)
        return error_set(err, -EEXIST,
                         "%s holds a checkpoint of dcpd's and a later one of PyTorch's; give the "
                         "path of its " MANIFEST_NAME " or its " TORCH_DCP_METADATA,
                         store->path);
    return native ? SOURCE_NATIVE : torch_dcp ? SOURCE_TORCH_DCP : SOURCE_SAFETENSORS;
}

static int stamp_as(int kind, struct store *store, const char *file, struct checkpoint_stamp *stamp,
                    struct error *err) {
    return kind < 0                   ? kind
           : kind == SOURCE_NATIVE    ? native_stamp(store, stamp, err)
           : kind == SOURCE_TORCH_DCP ? torch_dcp_stamp(store, stamp, err)
                                      : hf_stamp(store, file, stamp, err);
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
    r = kind == SOURCE_TORCH_DCP ? torch_dcp_read(store, checkpoint_index, err)
                                 : hf_read(store, file, checkpoint_index, err);
    if (r == 0 && (r = checkpoint_index_finish(checkpoint_index, err)) < 0)
        error_prefix(err, "%s", store->path);
    if (r < 0)
        checkpoint_index_unref(checkpoint_index);
    else
        *out = checkpoint_index;
    return r;
}
