#include "common/source/native.h"

#include "common/format/manifest.h"
#include "common/format/shard_file.h"

#define MANIFEST_MAX (16 * GIB)

bool native_has_mark(const struct folder *folder, const char *name) {
    struct span mark = span_of(SHARD_FILE_MARK);
    struct buffer start = {0};
    size_t size = sizeof(uint64_t) + mark.size;
    bool marked = folder_read(folder, name, size, &start, NULL) == 0 && start.count == size &&
                  memcmp(start.at + sizeof(uint64_t), mark.data, mark.size) == 0;
    buffer_free(&start);
    return marked;
}

bool native_owns(const struct folder *folder, const char *name) {
    uint64_t daemon;
    enum name_kind kind = classify_name(name, &daemon);
    return kind != NAME_FOREIGN && (kind != NAME_STOCK || native_has_mark(folder, name));
}

int native_stamp(const struct folder *folder, struct checkpoint_stamp *stamp, struct error *err) {
    struct buffer bytes = {0};
    struct file_status status = {0};
    int r = source_read(folder, MANIFEST_NAME, MANIFEST_HEAD_MAX, &bytes, &status, err);
    if (r == 0 && manifest_read_id(buffer_span(&bytes), &stamp->id, err) < 0)
        r = source_blame(folder, MANIFEST_NAME, err);
    stamp->changed = status.size + status.modified_ns;
    buffer_free(&bytes);
    return r;
}

int native_open(const struct folder *folder, struct catalogue **out, struct error *err) {
    struct buffer bytes = {0};
    int r = source_read_whole(folder, MANIFEST_NAME, MANIFEST_MAX, &bytes, NULL, err);
    if (r == 0 && manifest_unpack(buffer_span(&bytes), out, err) < 0)
        r = source_blame(folder, MANIFEST_NAME, err);
    buffer_free(&bytes);
    return r;
}
