#include "daemon/snapshot/snapshot.h"

#include "common/base/hash.h"
#include "common/copy/crc.h"

#define BLOCK BLOCK_SIZE_DEFAULT

uint64_t piece_size_of(const Pb__Piece *record) {
    uint64_t blocks = 0;
    for (size_t i = 0; i < record->n_sizes && blocks <= record->n_checksums; i++)
        blocks += divide_up(record->sizes[i], BLOCK);
    return record->n_slots == record->n_sizes && blocks == record->n_checksums ? blocks * BLOCK
                                                                               : UINT64_MAX;
}

struct piece *piece_new(const Pb__Piece *record, struct staging_buffer *staging) {
    struct piece *piece = malloc(sizeof *piece);
    Pb__Piece *copy = message_copy(record);
    if (piece && copy) {
        *piece = (struct piece){1, copy, piece_size_of(record), staging};
        return piece;
    }
    free(piece);
    message_free(copy);
    if (staging)
        staging_release(staging, false);
    return NULL;
}

int piece_from_bytes(struct staging_pool *staging_pool, uint32_t rank, struct span bytes,
                     struct piece **out, struct error *err) {
    Pb__Piece record = PB__PIECE__INIT;
    record.rank = rank;
    record.n_slots = record.n_sizes = 1;
    record.slots = (uint32_t[]){0};
    record.sizes = (uint64_t[]){bytes.size};
    record.n_checksums = divide_up(bytes.size, BLOCK);
    record.checksums = new_array(record.n_checksums, sizeof *record.checksums);
    struct staging_buffer *staging = NULL;
    int r = record.checksums
                ? staging_new_aside(staging_pool, record.n_checksums * BLOCK, &staging, err)
                : error_memory(err);
    for (size_t done = 0; r == 0 && done < bytes.size; done += BLOCK) {
        struct span block = {bytes.data + done, MIN(BLOCK, bytes.size - done)};
        record.checksums[done / BLOCK] = checksum_of(block);
        memcpy(staging->data + done, block.data, block.size);
    }
    if (r == 0 && !(*out = piece_new(&record, staging)))
        r = error_memory(err);
    free(record.checksums);
    return r;
}

struct piece *piece_ref(struct piece *piece) {
    piece->references++;
    return piece;
}

void piece_unref(struct piece *piece) {
    if (!piece || --piece->references)
        return;
    struct staging_buffer *staging = piece->staging;
    message_free(piece->record);
    free(piece);
    if (staging)
        staging_release(staging, false);
}

bool piece_find_file(const Pb__Piece *record, uint32_t slot, uint64_t *offset, uint64_t *size) {
    *offset = 0;
    for (size_t i = 0; i < record->n_slots; i++) {
        *size = record->sizes[i];
        if (record->slots[i] == slot)
            return true;
        *offset += round_up(*size, BLOCK);
    }
    return false;
}

static struct hash hash_of_file(const Pb__Piece *record, size_t file) {
    struct hash hash = {0};
    if ((file + 1) * sizeof hash <= record->hashes.len)
        memcpy(&hash, record->hashes.data + file * sizeof hash, sizeof hash);
    return hash;
}

bool piece_find_twin(const Pb__Piece *record, size_t file, const Pb__Piece *other,
                     uint64_t *offset) {
    struct hash hash = hash_of_file(record, file);
    *offset = 0;
    for (size_t i = 0; !hash_equal(hash, (struct hash){0}) && i < other->n_sizes; i++) {
        if (other->sizes[i] == record->sizes[file] && hash_equal(hash_of_file(other, i), hash))
            return true;
        *offset += round_up(other->sizes[i], BLOCK);
    }
    return false;
}

bool piece_is_sound(const Pb__Piece *record, const uint8_t *data, uint64_t offset, uint64_t size) {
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

struct piece *snapshot_piece(const struct snapshot *snapshot, uint32_t rank) {
    for (size_t i = 0; i < snapshot->pieces.count; i++)
        if (snapshot->pieces.at[i]->record->rank == rank)
            return snapshot->pieces.at[i];
    return NULL;
}

static bool is_selected(const Pb__Piece *record, struct selection selection) {
    for (size_t i = 0; i < selection.count; i++)
        if (selection.ranks[i] == record->rank)
            return true;
    return !selection.count && (selection.brief || selection.replicas || !record->replica);
}

Pb__Holding *snapshot_describe(const struct snapshot *snapshot, struct selection selection) {
    Pb__Step step = step_to_message(&snapshot->step);
    Pb__Step base = step_to_message(&snapshot->label.base);
    Pb__Label label = PB__LABEL__INIT;
    label.root = snapshot->label.root;
    label.basis = &base;
    Pb__Holding holding = PB__HOLDING__INIT;
    holding.step = &step;
    holding.world_size = snapshot->world_size;
    holding.label = snapshot_has_manifest(snapshot) ? &label : NULL;
    holding.durable = snapshot->durable;
    holding.pieces = new_array(snapshot->pieces.count, sizeof *holding.pieces);
    Pb__Piece *records = new_array(snapshot->pieces.count, sizeof *records);
    for (size_t i = 0; holding.pieces && records && i < snapshot->pieces.count; i++) {
        const struct piece *piece = snapshot->pieces.at[i];
        records[i] = *piece->record;
        records[i].inode = piece->staging ? piece->staging->inode : 0;
        if (selection.brief)
            records[i].n_slots = records[i].n_sizes = records[i].n_checksums =
                records[i].hashes.len = 0;
        if (is_selected(&records[i], selection))
            holding.pieces[holding.n_pieces++] = &records[i];
    }
    Pb__Holding *copy = holding.pieces && records ? message_copy(&holding) : NULL;
    free(holding.pieces);
    free(records);
    return copy;
}

void snapshot_empty(struct snapshot *snapshot) {
    for (size_t i = 0; i < snapshot->pieces.count; i++)
        piece_unref(snapshot->pieces.at[i]);
    vec_free(&snapshot->pieces);
}
