#include "daemon/snapshot/buffers.h"

#include "common/copy/crc.h"

#define BLOCK BLOCK_SIZE_DEFAULT

struct snapshot_buffer *snapshot_buffer_new(const Pb__SnapshotBuffer *record,
                                            struct staging_buffer *staging) {
    struct snapshot_buffer *buffer = malloc(sizeof *buffer);
    Pb__SnapshotBuffer *copy = message_copy(record);
    if (buffer && copy) {
        copy->inode = staging ? staging->inode : 0;
        *buffer = (struct snapshot_buffer){1, copy, snapshot_buffer_size_of(record), staging};
        return buffer;
    }
    free(buffer);
    message_free(copy);
    if (staging)
        staging_release(staging, false);
    return NULL;
}

struct snapshot_buffer *snapshot_buffer_of_stream(const struct stream_files *files,
                                                  struct staging_buffer *staging) {
    struct hash *hashes = new_array(files->file_count, sizeof *hashes);
    Pb__SnapshotBuffer record = PB__SNAPSHOT_BUFFER__INIT;
    record.rank = files->rank;
    record.n_slots = record.n_sizes = files->file_count;
    record.slots = new_array(files->file_count, sizeof *record.slots);
    record.sizes = new_array(files->file_count, sizeof *record.sizes);
    record.checksums = files->checksums;
    record.n_checksums = files->stream_size / BLOCK;
    record.hashes = (ProtobufCBinaryData){files->file_count * sizeof *hashes, (uint8_t *)hashes};
    struct snapshot_buffer *buffer = NULL;
    if (record.slots && record.sizes && hashes) {
        for (size_t i = 0; i < files->file_count; i++) {
            hashes[i] = stream_files_hash(files, i);
            record.slots[i] = files->rank_files->files.at[i].slot;
            record.sizes[i] = files->rank_files->files.at[i].size;
        }
        buffer = snapshot_buffer_new(&record, staging);
    } else if (staging) {
        staging_release(staging, false);
    }
    free(hashes);
    free(record.slots);
    free(record.sizes);
    return buffer;
}

int snapshot_buffer_of_manifest(struct staging_pool *pool, uint32_t world_size, struct span bytes,
                                struct snapshot_buffer **out, struct error *err) {
    Pb__SnapshotBuffer record = PB__SNAPSHOT_BUFFER__INIT;
    record.rank = world_size;
    record.n_slots = record.n_sizes = 1;
    record.slots = (uint32_t[]){0};
    record.sizes = (uint64_t[]){bytes.size};
    record.n_checksums = divide_up(bytes.size, BLOCK);
    record.checksums = new_array(record.n_checksums, sizeof *record.checksums);
    struct staging_buffer *staging = NULL;
    int r = record.checksums
                ? staging_new_unbudgeted(pool, record.n_checksums * BLOCK, &staging, err)
                : error_memory(err);
    for (size_t done = 0; r == 0 && done < bytes.size; done += BLOCK) {
        struct span block = {bytes.data + done, MIN(BLOCK, bytes.size - done)};
        record.checksums[done / BLOCK] = checksum_of(block);
        memcpy(staging->data + done, block.data, block.size);
    }
    if (r == 0 && !(*out = snapshot_buffer_new(&record, staging)))
        r = error_memory(err);
    free(record.checksums);
    return r;
}

struct snapshot_buffer *snapshot_buffer_ref(struct snapshot_buffer *buffer) {
    buffer->references++;
    return buffer;
}

void snapshot_buffer_unref(struct snapshot_buffer *buffer) {
    if (!buffer || --buffer->references)
        return;
    struct staging_buffer *staging = buffer->staging;
    message_free(buffer->record);
    free(buffer);
    if (staging)
        staging_release(staging, false);
}

bool snapshot_add_buffer(struct snapshot *snapshot, struct snapshot_buffer *buffer) {
    if (buffer && vec_push(&snapshot->buffers, buffer))
        return true;
    snapshot_buffer_unref(buffer);
    return false;
}

void snapshot_release_buffers(struct snapshot *snapshot) {
    for (size_t i = 0; i < snapshot->buffers.count; i++)
        snapshot_buffer_unref(snapshot->buffers.at[i]);
    vec_free(&snapshot->buffers);
}
