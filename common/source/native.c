#include "common/source/native.h"

#include "common/format/manifest.h"
#include "common/format/shard_file.h"
#include "common/source/torch_dcp.h"

#define MANIFEST_MAX (16 * GIB)

bool native_has_mark(struct store *store, const char *name) {
    struct span mark = span_of(SHARD_FILE_MARK);
    struct buffer start = {0};
    size_t size = sizeof(uint64_t) + mark.size;
    bool marked = store_read(store, name, size, &start, NULL) == 0 && start.count == size &&
                  memcmp(start.at + sizeof(uint64_t), mark.data, mark.size) == 0;
    buffer_free(&start);
    return marked;
}

int native_find_marker(struct store *store, struct object_status *status) {
    struct buffer start = {0};
    int r = store_read(store, TORCH_DCP_METADATA, sizeof NATIVE_MARKER, &start, status);
    if (r == 0)
        r = span_equal(buffer_span(&start), span_of(NATIVE_MARKER)) ? METADATA_MARKER
                                                                    : METADATA_OF_PYTORCH;
    buffer_free(&start);
    return r;
}

bool native_owns(struct store *store, const char *name) {
    struct checkpoint_id tag;
    enum shard_name_kind kind = shard_name_read(name, &tag);
    return kind == SHARD_NAME_OURS ||
           (kind == SHARD_NAME_UNTAGGED && native_has_mark(store, name)) ||
           unfinished_name_read(name, &tag) != UNFINISHED_NOT;
}

int native_stamp(struct store *store, struct checkpoint_stamp *stamp, struct error *err) {
    struct buffer bytes = {0};
    struct object_status status = {0};
    int r = source_read(store, MANIFEST_NAME, MANIFEST_HEAD_MAX, &bytes, &status, err);
    if (r == 0 && manifest_read_id(buffer_span(&bytes), &stamp->id, err) < 0)
        r = source_prefix_error(store, MANIFEST_NAME, err);
    stamp->changed = status.size + status.modified_ns;
    buffer_free(&bytes);
    return r;
}

int native_read_manifest(struct store *store, struct buffer *out, struct error *err) {
    return source_read_whole(store, MANIFEST_NAME, MANIFEST_MAX, out, NULL, err);
}

int native_open(struct store *store, struct checkpoint_index **out, struct error *err) {
    struct buffer bytes = {0};
    int r = native_read_manifest(store, &bytes, err);
    if (r == 0 && manifest_unpack(buffer_span(&bytes), out, err) < 0)
        r = source_prefix_error(store, MANIFEST_NAME, err);
    buffer_free(&bytes);
    return r;
}
