#include "daemon/core/member/snapshot.h"

#include "common/base/hash.h"
#include "common/copy/crc.h"

#define BLOCK BLOCK_SIZE_DEFAULT

uint64_t snapshot_buffer_size_of(const Pb__SnapshotBuffer *record) {
    uint64_t blocks = 0;
    for (size_t i = 0; i < record->n_sizes && blocks <= record->n_checksums; i++)
        blocks += divide_up(record->sizes[i], BLOCK);
    return record->n_slots == record->n_sizes && blocks == record->n_checksums ? blocks * BLOCK
                                                                               : UINT64_MAX;
}

bool snapshot_buffer_find_file(const Pb__SnapshotBuffer *record, uint32_t slot, uint64_t *offset,
                               uint64_t *size) {
    *offset = 0;
    for (size_t i = 0; i < record->n_slots; i++) {
        *size = record->sizes[i];
        if (record->slots[i] == slot)
            return true;
        *offset += round_up(*size, BLOCK);
    }
    return false;
}

static struct hash hash_of_file(const Pb__SnapshotBuffer *record, size_t file) {
    struct hash hash = {0};
    if ((file + 1) * sizeof hash <= record->hashes.len)
        memcpy(&hash, record->hashes.data + file * sizeof hash, sizeof hash);
    return hash;
}

bool snapshot_buffer_find_same_file(const Pb__SnapshotBuffer *record, size_t file,
                                    const Pb__SnapshotBuffer *other, uint64_t *offset) {
    struct hash hash = hash_of_file(record, file);
    *offset = 0;
    for (size_t i = 0; !hash_equal(hash, (struct hash){0}) && i < other->n_sizes; i++) {
        if (other->sizes[i] == record->sizes[file] && hash_equal(hash_of_file(other, i), hash))
            return true;
        *offset += round_up(other->sizes[i], BLOCK);
    }
    return false;
}

bool snapshot_buffer_is_intact(const Pb__SnapshotBuffer *record, const uint8_t *data,
                               uint64_t offset, uint64_t size) {
    uint64_t start = 0;
    for (size_t i = 0; i < record->n_sizes; i++) {
        uint64_t end = start + record->sizes[i];
        for (uint64_t at = MAX(start, offset); at < MIN(end, offset + size); at += BLOCK)
            if (checksum_of((struct span){data + at, MIN(BLOCK, end - at)}) !=
                record->checksums[at / BLOCK])
                return false;
        start = round_up(end, BLOCK);
    }
    return true;
}

struct snapshot_buffer *snapshot_find_buffer(const struct snapshot *snapshot, uint32_t rank) {
    for (size_t i = 0; i < snapshot->buffers.count; i++)
        if (snapshot->buffers.at[i]->record->rank == rank)
            return snapshot->buffers.at[i];
    return NULL;
}

static bool is_selected(const Pb__SnapshotBuffer *record, struct selection selection) {
    for (size_t i = 0; i < selection.count; i++)
        if (selection.ranks[i] == record->rank)
            return true;
    return !selection.count && (selection.brief || selection.replicas || !record->replica);
}

Pb__HeldSnapshot *snapshot_describe(const struct snapshot *snapshot, struct selection selection) {
    Pb__Step step = step_to_message(&snapshot->step);
    Pb__Step base = step_to_message(&snapshot->lineage.base);
    Pb__Lineage lineage = PB__LINEAGE__INIT;
    lineage.root = snapshot->lineage.root;
    lineage.basis = &base;
    Pb__HeldSnapshot held = PB__HELD_SNAPSHOT__INIT;
    held.step = &step;
    held.world_size = snapshot->world_size;
    held.lineage = snapshot_has_manifest(snapshot) ? &lineage : NULL;
    held.durable = snapshot->durable;
    held.buffers = new_array(snapshot->buffers.count, sizeof *held.buffers);
    Pb__SnapshotBuffer *records = new_array(snapshot->buffers.count, sizeof *records);
    for (size_t i = 0; held.buffers && records && i < snapshot->buffers.count; i++) {
        const struct snapshot_buffer *buffer = snapshot->buffers.at[i];
        records[i] = *buffer->record;
        if (selection.brief)
            records[i].n_slots = records[i].n_sizes = records[i].n_checksums =
                records[i].hashes.len = 0;
        if (is_selected(&records[i], selection))
            held.buffers[held.n_buffers++] = &records[i];
    }
    Pb__HeldSnapshot *copy = held.buffers && records ? message_copy(&held) : NULL;
    free(held.buffers);
    free(records);
    return copy;
}
