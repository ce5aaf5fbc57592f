#include "common/repo/stream_files.h"

#include "common/copy/crc.h"
#include "common/repo/reader.h"

bool stream_files_init_write(struct stream_files *files, struct store *store,
                             const struct rank_files *rank_files, struct checkpoint_id tag,
                             uint32_t rank) {
    *files = (struct stream_files){
        .store = store,
        .writing = true,
        .segments = &rank_files->segments,
        .stream_size = rank_files->stream_size,
        .uploads = new_array(rank_files->files.count, sizeof *files->uploads),
        .file_count = rank_files->files.count,
        .rank_files = rank_files,
        .tag = tag,
        .rank = rank,
        .checksums = new_array(rank_files->stream_size / BLOCK_SIZE_DEFAULT, sizeof(uint32_t)),
        .given = new_array(rank_files->stream_size / BLOCK_SIZE_DEFAULT, sizeof(bool)),
    };
    return files->checksums && files->given && files->uploads;
}

bool stream_files_init_read(struct stream_files *files, struct store *store,
                            const struct checkpoint_index *checkpoint_index,
                            const struct load_plan *plan) {
    *files = (struct stream_files){
        .store = store, .segments = &plan->segments, .stream_size = plan->stream_size};
    return reader_init(&files->reader, store, checkpoint_index, &plan->views);
}

static struct file_name name_of(const struct stream_files *files, size_t file) {
    return shard_name(files->tag, files->rank, files->rank_files->files.at[file].slot,
                      (uint32_t)file, (uint32_t)files->file_count);
}

static struct file_name temporary_name_of(const struct stream_files *files, size_t file) {
    /* A shared file may replace an upload that exists already, so it needs another temporary name.
     * No real slot has the top bit set. */
    uint32_t spare = files->sharing && files->sharing[file].shared ? 1u << 31 : 0;
    return upload_name(files->tag, files->rank, files->rank_files->files.at[file].slot | spare);
}

static int write_failed(const struct stream_files *files, int code, const char *doing,
                        struct error *err) {
    return error_system(err, code, "%s a file of rank %u in %s", doing, files->rank,
                        files->store->path);
}

static bool is_frozen(const struct stream_files *files, size_t file) {
    return files->rank_files->files.at[file].slot & SLOT_FROZEN;
}

bool stream_files_has_frozen(const struct stream_files *files) {
    for (size_t file = 0; file < files->file_count; file++)
        if (is_frozen(files, file))
            return true;
    return false;
}

bool stream_files_take_hashes(struct stream_files *files) {
    files->block_hashes = new_array(files->stream_size / BLOCK_SIZE_DEFAULT, sizeof(struct hash));
    return files->block_hashes;
}

bool stream_files_allow_sharing(struct stream_files *files) {
    return stream_files_take_hashes(files) &&
           (files->sharing = new_array(files->file_count, sizeof *files->sharing));
}

static const struct hash *hashes_of(const struct stream_files *files, size_t file) {
    return files->block_hashes + files->segments->at[file].stream_offset / BLOCK_SIZE_DEFAULT;
}

struct hash stream_files_hash(const struct stream_files *files, size_t file) {
    if (!files->block_hashes || !is_frozen(files, file))
        return (struct hash){0};
    return frozen_hash(hashes_of(files, file), files->segments->at[file].size);
}

/* Creates the file's upload, as a copy of `source` unless that is NULL. */
static int create(struct stream_files *files, size_t file, const struct frozen_file *source) {
    struct file_name name = name_of(files, file), temporary = temporary_name_of(files, file);
    struct upload_options options = {name.text, temporary.text,
                                     .bulk_size = files->rank_files->files.at[file].size};
    struct store *store = files->store;
    return source ? store->ops->create_copy(store, &options, source->folder, source->name.text,
                                            &files->uploads[file])
                  : store->ops->create(store, &options, &files->uploads[file]);
}

static int open_to_write(struct stream_files *files, size_t file, struct error *err) {
    struct sharing *sharing =
        files->sharing && is_frozen(files, file) ? &files->sharing[file] : NULL;
    if (sharing && !sharing->file.folder && files->root)
        frozen_file_find(&sharing->file, files->root, files->earlier_step,
                         name_of(files, file).text);
    if (sharing && (!sharing->file.folder || sharing->file.changing))
        sharing->plan = WRITE_AT_ONCE;
    int r = stream_files_reaches_storage(files, file) ? create(files, file, NULL) : 0;
    return r < 0 ? write_failed(files, r, "creating", err) : 0;
}

int stream_files_open(struct stream_files *files, struct error *err) {
    int r = 0;
    for (size_t i = 0; r == 0 && !files->in_memory && i < files->segments->count; i++) {
        uint32_t file = files->segments->at[i].file;
        r = files->writing ? open_to_write(files, file, err)
                           : reader_open(&files->reader, file, err);
    }
    return r;
}

bool stream_files_reaches_storage(const struct stream_files *files, size_t file) {
    return !files->in_memory && (!files->sharing || files->sharing[file].plan == WRITE_AT_ONCE ||
                                 files->sharing[file].plan == WRITE_LATE);
}

int stream_files_move(struct stream_files *files, const struct segment *segment, uint64_t at,
                      uint8_t *data, size_t size, struct error *err) {
    uint32_t file = segment->file;
    uint64_t offset = segment->file_offset + at - segment->stream_offset;
    if (!files->writing)
        return reader_read_but(
            &files->reader, file, offset, data, size,
            files->given ? files->given + at / files->reader.checkpoint_index->block_size : NULL,
            err);
    const struct buffer *header = &files->rank_files->files.at[file].header;
    if (offset < header->count)
        memcpy(data, header->at + offset, MIN(size, header->count - offset));
    uint64_t block = at / BLOCK_SIZE_DEFAULT;
    for (size_t done = 0; done < size; done += BLOCK_SIZE_DEFAULT, block++)
        if (!files->given[block])
            files->checksums[block] =
                checksum_of((struct span){data + done, MIN(size - done, BLOCK_SIZE_DEFAULT)});
    if (files->block_hashes && is_frozen(files, file))
        frozen_hash_blocks((struct span){data, size},
                           files->block_hashes + at / BLOCK_SIZE_DEFAULT);
    if (!stream_files_reaches_storage(files, file))
        return 0;
    int r = files->store->ops->write(files->uploads[file], (struct span){data, size}, offset);
    return r < 0 ? write_failed(files, r, "writing", err) : 0;
}

/* Shares the earlier file. If this file has been written already, its upload is dropped to save
 * space. */
static bool share(struct stream_files *files, size_t file) {
    struct upload *written = files->uploads[file];
    struct file_name written_name = temporary_name_of(files, file);
    files->sharing[file].shared = true;
    if (create(files, file, &files->sharing[file].file) < 0)
        return files->sharing[file].shared = false;
    if (written) {
        upload_release(written);
        store_remove(files->store, written_name.text, NULL);
    }
    return true;
}

int stream_files_share(struct stream_files *files, struct error *err) {
    for (size_t file = 0; file < files->file_count; file++) {
        struct sharing *sharing = &files->sharing[file];
        bool same =
            is_frozen(files, file) && frozen_file_matches(&sharing->file, hashes_of(files, file),
                                                          files->segments->at[file].size);
        if ((same && share(files, file)) || sharing->plan == WRITE_AT_ONCE) {
            sharing->plan = WRITE_NEVER;
            continue;
        }
        sharing->plan = WRITE_LATE;
        int r = create(files, file, NULL);
        if (r < 0)
            return write_failed(files, r, "creating", err);
    }
    return 0;
}

static int finish(struct stream_files *files, size_t file, struct error *err) {
    int r = files->store->ops->finish(files->uploads[file]);
    /* On NFS a rename that is reported as failed may have happened. Only this save has the name. */
    struct object *object = NULL;
    if (r < 0 && store_open(files->store, name_of(files, file).text, 0, &object) == 0)
        r = 0;
    object_close(object);
    if (r == -ENOENT)
        return error_set(err, -ECANCELED,
                         "the file that rank %u wrote is no longer in %s: another job saved there "
                         "meanwhile or took over its root, or it was deleted; save again",
                         files->rank, files->store->path);
    if (r < 0)
        return write_failed(files, r, "renaming", err);
    upload_release(files->uploads[file]);
    files->uploads[file] = NULL;
    return 0;
}

int stream_files_close(struct stream_files *files, struct error *err) {
    reader_close(&files->reader);
    size_t count = files->in_memory ? 0 : files->file_count;
    int r = 0;
    for (size_t file = 0; file < count; file++)
        if ((r = files->store->ops->seal(files->uploads[file])) < 0)
            return write_failed(files, r, "syncing", err);
    for (size_t file = 0; r == 0 && file < count; file++)
        r = finish(files, file, err);
    for (size_t file = 0; r == 0 && files->sharing && file < count; file++)
        if (is_frozen(files, file))
            frozen_file_replace(&files->sharing[file].file, files->store, name_of(files, file),
                                stream_files_hash(files, file));
    return r;
}

void stream_files_discard(struct stream_files *files) {
    reader_close(&files->reader);
    for (size_t file = 0; files->uploads && file < files->file_count; file++) {
        if (!files->uploads[file])
            continue;
        upload_release(files->uploads[file]);
        files->uploads[file] = NULL;
        store_remove(files->store, temporary_name_of(files, file).text, NULL);
    }
}

bool stream_files_add_names(const struct stream_files *files, struct intern *names) {
    for (size_t file = 0; file < files->file_count; file++)
        if (intern_add(names, span_of(name_of(files, file).text), NULL) < 0)
            return false;
    return true;
}

void stream_files_free(struct stream_files *files) {
    for (size_t file = 0; files->sharing && file < files->file_count; file++)
        frozen_file_free(&files->sharing[file].file);
    free(files->sharing);
    free(files->block_hashes);
    store_unref(files->root);
    free(files->uploads);
    free(files->checksums);
    free(files->given);
    reader_free(&files->reader);
}
