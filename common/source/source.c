#include "common/source/source.h"

#include "common/base/hash.h"
#include "common/format/manifest.h"
#include "common/source/hub.h"
#include "common/source/native.h"
#include "common/source/stock.h"

/* Foreign files have no checksums, so their blocks only set how finely they are read. */
#define FOREIGN_BLOCK (64 * KIB)

struct checkpoint_id checkpoint_id_from(struct span contents) {
    struct hash hash = hash_of(contents);
    struct checkpoint_id id;
    memcpy(&id, hash.bytes, sizeof id);
    return id;
}

int source_blame(const struct folder *folder, const char *name, struct error *err) {
    error_prefix(err, "%s/%s", folder->path, show_text(span_of(name)).text);
    return error_code(err);
}

int source_read(const struct folder *folder, const char *name, uint64_t most, struct buffer *out,
                struct file_status *status, struct error *err) {
    int r = folder_read(folder, name, most, out, status);
    if (r < 0)
        return error_system(err, r, "reading %s/%s", folder->path, show_text(span_of(name)).text);
    if (!span_starts_with(buffer_span(out), span_of("version https://git-lfs")))
        return 0;
    error_format(err, -EBADMSG, 0,
                 "it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`");
    return source_blame(folder, name, err);
}

int source_read_whole(const struct folder *folder, const char *name, uint64_t limit,
                      struct buffer *out, struct file_status *status, struct error *err) {
    struct file_status first = {0};
    int r = source_read(folder, name, 0, out, &first, err);
    if (r < 0 || first.size <= limit)
        return r < 0 ? r : source_read(folder, name, limit, out, status, err);
    error_format(err, -EBADMSG, 0,
                 "it has %s, over the limit of %s for such a file; check that it is the right one",
                 show_size(first.size).text, show_size(limit).text);
    return source_blame(folder, name, err);
}

/* A file that is there but cannot be read counts, so that its reader says why. */
static bool has_file(const struct folder *folder, const char *name, struct file_status *status) {
    struct buffer nothing = {0};
    int r = folder_read(folder, name, 0, &nothing, status);
    buffer_free(&nothing);
    return r != -ENOENT;
}

/* Returns a source_kind. */
static int find_kind(const struct folder *folder, struct error *err) {
    if (folder->file && strcmp(folder->file, MANIFEST_NAME) == 0)
        return SOURCE_NATIVE;
    if (folder->file)
        return strcmp(folder->file, STOCK_METADATA) == 0 ? SOURCE_STOCK : SOURCE_SAFETENSORS;
    struct file_status manifest = {0}, metadata = {0};
    bool native = has_file(folder, MANIFEST_NAME, &manifest);
    bool stock = has_file(folder, STOCK_METADATA, &metadata);
    if (native && manifest.modified_ns && metadata.modified_ns > manifest.modified_ns)
        return error_set(err, -EEXIST,
                         "%s holds a checkpoint of dcpd's and a later one of PyTorch's; give the "
                         "path of its " MANIFEST_NAME " or its " STOCK_METADATA,
                         folder->path);
    return native ? SOURCE_NATIVE : stock ? SOURCE_STOCK : SOURCE_SAFETENSORS;
}

static int stamp_as(int kind, const struct folder *folder, struct checkpoint_stamp *stamp,
                    struct error *err) {
    static int (*const stamps[])(const struct folder *, struct checkpoint_stamp *,
                                 struct error *) = {
        [SOURCE_NATIVE] = native_stamp,
        [SOURCE_SAFETENSORS] = hub_stamp,
        [SOURCE_STOCK] = stock_stamp,
    };
    return kind < 0 ? kind : stamps[kind](folder, stamp, err);
}

int checkpoint_stamp(const struct folder *folder, struct checkpoint_stamp *stamp,
                     struct error *err) {
    return stamp_as(find_kind(folder, err), folder, stamp, err);
}

int checkpoint_open(const struct folder *folder, struct catalogue **out, struct error *err) {
    int kind = find_kind(folder, err);
    if (kind == SOURCE_NATIVE)
        return native_open(folder, out, err);
    struct checkpoint_stamp stamp;
    int r = stamp_as(kind, folder, &stamp, err);
    if (r < 0)
        return r;
    struct catalogue *catalogue = catalogue_new();
    if (!catalogue)
        return error_memory(err);
    catalogue->id = stamp.id;
    catalogue->kind = (enum source_kind)kind;
    catalogue->block_size = FOREIGN_BLOCK;
    r = (kind == SOURCE_STOCK ? stock_read : hub_read)(folder, catalogue, err);
    if (r == 0 && (r = catalogue_finish(catalogue, err)) < 0)
        error_prefix(err, "%s", folder->path);
    if (r < 0)
        catalogue_unref(catalogue);
    else
        *out = catalogue;
    return r;
}
