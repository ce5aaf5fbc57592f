#include "common/storage/reader.h"

#include <inttypes.h>

#include "common/format/checksum.h"
#include "common/format/manifest.h"
#include "common/format/shard_file.h"

#define MANIFEST_MAX (16 * GIB)

/* Reads up to `most` bytes from the start of a file. */
static int read_start(const struct folder *folder, const char *name, uint64_t most,
                      struct buffer *out, struct file_status *status) {
    const struct storage *storage = folder->storage;
    int file = storage->open(folder->descriptor, name, 0, 0);
    if (file < 0)
        return file;
    int r = storage->status(file, status);
    if (r == 0) {
        size_t size = MIN(status->size, most);
        uint8_t *data = buffer_extend(out, size);
        r = data ? storage_read(storage, file, data, size, size, 0) : -ENOMEM;
    }
    storage->close(file);
    return r;
}

bool checkpoint_has_mark(const struct folder *folder, const char *name) {
    struct span mark = span_of(SHARD_FILE_MARK);
    struct buffer start = {0};
    struct file_status status;
    size_t size = sizeof(uint64_t) + mark.size;
    bool marked = read_start(folder, name, size, &start, &status) == 0 && start.count == size &&
                  memcmp(start.at + sizeof(uint64_t), mark.data, mark.size) == 0;
    buffer_free(&start);
    return marked;
}

static int explain_absence(const struct folder *folder, struct error *err) {
    const char *why = "";
    struct blobs names = {0};
    folder->storage->list(folder->descriptor, &names);
    for (size_t i = 0; i < blobs_count(&names); i++) {
        const char *name = (const char *)blobs_get(&names, i).data;
        uint64_t daemon;
        enum name_kind kind = classify_name(name, &daemon);
        if (kind != NAME_FOREIGN && (kind != NAME_STOCK || checkpoint_has_mark(folder, name))) {
            why = ", only files of a save that did not finish; use an earlier checkpoint";
            break;
        }
    }
    blobs_free(&names);
    return error_set(err, -ENOENT, "there is no checkpoint in %s: it has no " MANIFEST_NAME "%s",
                     folder->path, why);
}

static int read_manifest(const struct folder *folder, uint64_t most, struct buffer *bytes,
                         struct file_status *status, struct error *err) {
    int r = read_start(folder, MANIFEST_NAME, most, bytes, status);
    if (r == -ENOENT)
        return explain_absence(folder, err);
    return r < 0 ? error_system(err, r, "reading %s/" MANIFEST_NAME, folder->path) : 0;
}

int checkpoint_stamp(const struct folder *folder, struct manifest_stamp *stamp, struct error *err) {
    struct buffer bytes = {0};
    int r = read_manifest(folder, MANIFEST_HEAD_MAX, &bytes, &stamp->status, err);
    if (r == 0 && (r = manifest_read_id(buffer_span(&bytes), &stamp->id, err)) < 0)
        error_prefix(err, "%s/" MANIFEST_NAME, folder->path);
    buffer_free(&bytes);
    return r;
}

int checkpoint_open(const struct folder *folder, struct catalogue **out, struct error *err) {
    struct buffer bytes = {0};
    struct file_status status;
    int r = read_manifest(folder, MANIFEST_MAX, &bytes, &status, err);
    if (r == 0 && (r = manifest_unpack(buffer_span(&bytes), out, err)) < 0)
        error_prefix(err, "%s/" MANIFEST_NAME, folder->path);
    buffer_free(&bytes);
    return r;
}

int checkpoint_open_file(const struct folder *folder, const struct catalogue *catalogue,
                         uint32_t file, struct error *err) {
    const struct stored_file *stored = &catalogue->files[file];
    struct file_status status = {0};
    int descriptor = folder->storage->open(folder->descriptor, stored->name, OPEN_DIRECT, 0);
    int r = descriptor < 0 ? descriptor : folder->storage->status(descriptor, &status);
    if (r == 0 && status.size == stored->size)
        return descriptor;
    if (descriptor >= 0)
        folder->storage->close(descriptor);

    struct shown name = show_text(span_of(stored->name));
    struct shown holds = catalogue_show_range(catalogue, file, 0, stored->size);
    if (r < 0)
        return error_system(err, r, "opening %s/%s, which holds %s", folder->path, name.text,
                            holds.text);
    return error_set(err, -EBADMSG,
                     "%s/%s, which holds %s, has %" PRIu64 " bytes but was saved with %" PRIu64
                     "; restore the file or use another checkpoint",
                     folder->path, name.text, holds.text, status.size, stored->size);
}

int checkpoint_read(const struct folder *folder, const struct catalogue *catalogue, uint32_t file,
                    int descriptor, uint64_t offset, uint8_t *data, size_t size,
                    struct error *err) {
    const struct stored_file *stored = &catalogue->files[file];
    int r = storage_read(folder->storage, descriptor, data, round_up(size, DIRECT_ALIGNMENT), size,
                         offset);
    if (r < 0)
        return error_system(err, r, "reading %s from %s/%s",
                            catalogue_show_range(catalogue, file, offset, offset + size).text,
                            folder->path, show_text(span_of(stored->name)).text);
    for (size_t done = 0; done < size; done += catalogue->block_size) {
        struct span block = {data + done, MIN(size - done, catalogue->block_size)};
        uint64_t at = offset + done;
        if (checksum_of(block) != stored->checksums[at / catalogue->block_size])
            return error_set(err, -EBADMSG,
                             "%s/%s is damaged: the block at byte %" PRIu64
                             ", which holds %s, has the wrong checksum; restore the file or use "
                             "another checkpoint",
                             folder->path, show_text(span_of(stored->name)).text, at,
                             catalogue_show_range(catalogue, file, at, at + block.size).text);
    }
    return 0;
}
