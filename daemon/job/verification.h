/* How a load verifies checksums, whether its bytes are in a stream or in a snapshot buffer. A block
 * that goes whole into one host shard is assigned to that rank, which takes its checksum during the
 * copy, so that the bytes pass through a core once and not twice. The daemon takes the checksums of
 * all other blocks itself, before they are copied. It compares both kinds with the manifest's. */
#pragma once

#include "common/repo/reader.h"
#include "common/tensor/piece.h"
#include "proto/client.pb-c.h"

/* Blocks of stored files, as they lie in a stream or a snapshot buffer. */
struct checked_blocks {
    const struct checkpoint_index *index;
    const vec_segments *segments;
    uint64_t size;
    bool **assigned; /* for each block, whether a rank has it; allocated at the first assignment */
};

struct block_origin {
    uint32_t file;
    uint64_t offset;
};

/* The blocks that are assigned to one rank. A zeroed struct has none. */
struct rank_checks {
    vec_u32 blocks;                   /* their numbers, ascending */
    VEC(struct block_origin) origins; /* for each of them */
    size_t compared;
};

/* Assigns the rank the blocks that lie within one of its `pieces` and that no other rank has.
 * Returns false if memory runs out. */
bool rank_checks_assign(struct rank_checks *checks, struct checked_blocks blocks,
                        const struct layout *wanted, const vec_u64 *pieces);

/* Fails unless the rank has given the right checksum for each of its blocks before progress->done.
 */
int rank_checks_compare(struct rank_checks *checks, const struct reader *reader,
                        const Pb__Progress *progress, struct error *err);

void rank_checks_free(struct rank_checks *checks);

/* Verifies the blocks at `data` that no rank has been assigned, on several threads. It blocks. A
 * stream's pipeline does the same for each chunk as it reads it. */
int verify_unassigned(struct checked_blocks blocks, const uint8_t *data,
                      const struct reader *reader, unsigned threads, struct error *err);
