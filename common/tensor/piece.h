/* Bytes move between storage and a rank as a stream: for a save, the rank's files end to end; for
 * a load, the blocks that the node needs. A piece says where a box of a shard lies in the stream.
 *
 * Pieces are 64-bit words: the shard, the stream offset of the box's first element, and a count of
 * dimensions; then for each dimension the box's start within the shard, its extent, and its stride
 * in the stream in elements. A count of 0 means the whole shard, row-major and dense. */
#pragma once

#include "common/base/vec.h"

enum {
    PIECE_SHARD,
    PIECE_OFFSET,
    PIECE_DIMS,
    PIECE_HEAD_WORDS,
};

enum {
    PIECE_START,
    PIECE_EXTENT,
    PIECE_STRIDE,
    PIECE_AXIS_WORDS,
};

/* The unit of checksums and of reading. Every file and segment starts on a block in the stream. */
#define BLOCK_SIZE_DEFAULT (256 * KIB)

/* A range of a file, and its place in the stream. It starts on a block boundary of the file, and
 * ends on one or at the end of the file. */
struct segment {
    uint32_t file;
    uint64_t file_offset, stream_offset, size;
};

typedef VEC(struct segment) vec_segments;

static inline struct span pieces_span(const vec_u64 *words) {
    return (struct span){(const uint8_t *)words->at, words->count * sizeof *words->at};
}
