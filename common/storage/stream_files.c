#include "common/storage/stream_files.h"

#include "common/copy/crc.h"
#include "common/storage/reader.h"

static bool allocate_descriptors(struct stream_files *files) {
    files->descriptors = new_array(files->file_count, sizeof *files->descriptors);
    for (size_t i = 0; files->descriptors && i < files->file_count; i++)
        files->descriptors[i] = -1;
    return files->descriptors;
}

bool stream_files_init_write(struct stream_files *files, struct folder folder,
                             const struct rank_files *rank_files, struct checkpoint_id id,
                             uint32_t rank, mode_t mode) {
    *files = (struct stream_files){
        .folder = folder,
        .writing = true,
        .segments = &rank_files->segments,
        .stream_size = rank_files->stream_size,
        .file_count = rank_files->files.count,
        .rank_files = rank_files,
        .id = id,
        .rank = rank,
        .mode = mode,
        .checksums = new_array(rank_files->stream_size / BLOCK_SIZE_DEFAULT, sizeof(uint32_t)),
        .given = new_array(rank_files->stream_size / BLOCK_SIZE_DEFAULT, sizeof(bool)),
    };
    return files->checksums && files->given && allocate_descriptors(files);
}

bool stream_files_init_read(struct stream_files *files, struct folder folder,
                            const struct catalogue *catalogue, const struct load_plan *plan) {
    *files = (struct stream_files){
        .folder = folder, .segments = &plan->segments, .stream_size = plan->stream_size};
    return reader_init(&files->reader, folder, catalogue, &plan->views);
}

static struct file_name name_of(const struct stream_files *files, size_t file) {
    return unfinished_name(files->id, files->rank, files->rank_files->files.at[file].slot);
}

static int write_failed(const struct stream_files *files, int code, const char *doing,
                        struct error *err) {
    return error_system(err, code, "%s a file of rank %u in %s", doing, files->rank,
                        files->folder.path);
}

static int create(struct stream_files *files, size_t file, struct error *err) {
    const struct storage *storage = files->folder.storage;
    int r = storage->open(files->folder.descriptor, name_of(files, file).text,
                          OPEN_CREATE | OPEN_DIRECT, files->mode);
    if (r < 0)
        return write_failed(files, r, "creating", err);
    files->descriptors[file] = r;
    /* Direct writes that extend a file take turns, and a full disk is better met now. */
    uint64_t size = round_up(files->rank_files->files.at[file].size, DIRECT_ALIGNMENT);
    r = size ? storage->reserve(r, size) : 0;
    return r < 0 ? write_failed(files, r, "making room for", err) : 0;
}

int stream_files_open(struct stream_files *files, struct error *err) {
    int r = 0;
    for (size_t i = 0; r >= 0 && !files->in_memory && i < files->segments->count; i++) {
        uint32_t file = files->segments->at[i].file;
        r = files->writing ? create(files, file, err) : reader_open(&files->reader, file, err);
    }
    return MIN(r, 0);
}

int stream_files_move(struct stream_files *files, const struct segment *segment, uint64_t at,
                      uint8_t *data, size_t size, struct error *err) {
    uint32_t file = segment->file;
    uint64_t offset = segment->file_offset + at - segment->stream_offset;
    if (files->detour)
        return files->detour(files->detour_context, file, offset, data, size, err);
    if (!files->writing)
        return reader_read_but(
            &files->reader, file, offset, data, size,
            files->given ? files->given + at / files->reader.catalogue->block_size : NULL, err);
    const struct buffer *header = &files->rank_files->files.at[file].header;
    if (offset < header->count)
        memcpy(data, header->at + offset, MIN(size, header->count - offset));
    uint64_t block = at / BLOCK_SIZE_DEFAULT;
    for (size_t done = 0; done < size; done += BLOCK_SIZE_DEFAULT, block++)
        if (!files->given[block])
            files->checksums[block] =
                checksum_of((struct span){data + done, MIN(size - done, BLOCK_SIZE_DEFAULT)});
    if (files->in_memory)
        return 0;
    int r = storage_write(files->folder.storage, files->descriptors[file],
                          (struct span){data, round_up(size, DIRECT_ALIGNMENT)}, offset);
    return r < 0 ? write_failed(files, r, "writing", err) : 0;
}

int stream_files_close(struct stream_files *files, struct error *err) {
    const struct storage *storage = files->folder.storage;
    reader_close(&files->reader);
    for (size_t file = 0; !files->in_memory && file < files->file_count; file++) {
        int descriptor = files->descriptors[file];
        /* The last write was rounded up. */
        uint64_t size = files->rank_files->files.at[file].size;
        int r = size % DIRECT_ALIGNMENT ? storage->truncate(descriptor, size) : 0;
        r = r < 0 ? r : storage->sync(descriptor);
        int closed = storage->close(descriptor);
        files->descriptors[file] = -1;
        if (r < 0 || closed < 0)
            return write_failed(files, r < 0 ? r : closed, "syncing", err);
    }
    return 0;
}

void stream_files_discard(struct stream_files *files) {
    const struct storage *storage = files->folder.storage;
    reader_close(&files->reader);
    for (size_t file = 0; !files->in_memory && file < files->file_count; file++) {
        if (files->descriptors[file] >= 0)
            storage->close(files->descriptors[file]);
        files->descriptors[file] = -1;
        storage->remove(files->folder.descriptor, name_of(files, file).text);
    }
}

void stream_files_free(struct stream_files *files) {
    free(files->descriptors);
    free(files->checksums);
    free(files->given);
    reader_free(&files->reader);
}
