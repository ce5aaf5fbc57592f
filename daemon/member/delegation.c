#include "daemon/member/delegation.h"

static void mark_covered(const struct layout *wanted, const vec_u64 *pieces, uint64_t block_size,
                         bool *covered) {
    for (size_t at = 0; at < pieces->count;) {
        const uint64_t *piece = pieces->at + at;
        at += PIECE_HEAD_WORDS + piece[PIECE_DIMS] * PIECE_AXIS_WORDS;
        uint64_t bytes = piece[PIECE_DIMS] ? 0 : layout_shard_bytes(wanted, piece[PIECE_SHARD]);
        uint64_t end = (piece[PIECE_OFFSET] + bytes) / block_size;
        for (uint64_t block = divide_up(piece[PIECE_OFFSET], block_size); block < end; block++)
            covered[block] = true;
    }
}

bool delegation_make(struct delegation *delegation, struct stream_files *files,
                     const struct layout *wanted, const vec_u64 *pieces) {
    const struct checkpoint_index *checkpoint_index = files->reader.checkpoint_index;
    uint64_t block_size = checkpoint_index->block_size, count = files->stream_size / block_size;
    bool *covered = new_array(count, sizeof *covered);
    bool ok = covered && (files->given || (files->given = new_array(count, sizeof *files->given)));
    if (ok)
        mark_covered(wanted, pieces, block_size, covered);
    for (size_t i = 0; ok && i < files->segments->count; i++) {
        const struct segment *segment = &files->segments->at[i];
        bool stored = segment->file < checkpoint_index->files.count &&
                      checkpoint_index->files.at[segment->file].checksums;
        for (uint64_t at = 0; ok && stored && at + block_size <= segment->size; at += block_size) {
            uint64_t block = (segment->stream_offset + at) / block_size;
            if (!covered[block] || files->given[block] || block >= NO_INDEX)
                continue;
            ok = files->given[block] =
                vec_push(&delegation->blocks, (uint32_t)block) &&
                vec_push(&delegation->homes,
                         (struct delegated){segment->file, segment->file_offset + at});
        }
    }
    free(covered);
    return ok;
}

int delegation_confirm(struct delegation *delegation, const struct stream_files *files,
                       const Pb__Progress *progress, struct error *err) {
    uint64_t end = progress->done / files->reader.checkpoint_index->block_size;
    for (size_t next = 0; delegation->confirmed < delegation->blocks.count &&
                          delegation->blocks.at[delegation->confirmed] < end;
         next++, delegation->confirmed++) {
        if (next == progress->n_checksums ||
            progress->checksums[next] >> 32 != delegation->blocks.at[delegation->confirmed])
            return error_set(err, -EPROTO, "a copy has left a block unchecked");
        struct delegated home = delegation->homes.at[delegation->confirmed];
        if (reader_compare(&files->reader, home.file, home.offset,
                           (uint32_t)progress->checksums[next], err) < 0)
            return error_code(err);
    }
    return 0;
}

void delegation_free(struct delegation *delegation) {
    vec_free(&delegation->blocks);
    vec_free(&delegation->homes);
}
