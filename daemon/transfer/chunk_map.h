/* Says where each chunk of a save's stream lies in a staging buffer that still lacks pages.
 *
 * The first touch of memory can take longer than writing it to storage. So a chunk takes the
 * position of one that has been written, if there is any, and otherwise an untouched position. The
 * copy never waits for storage, and touches only as much memory as storage lags behind. */
#pragma once

#include "common/base/util.h"

struct chunk_map {
    /* For each chunk, its position in the buffer, counted in chunks. NULL if there is no map. An
     * entry never changes, so worker threads may read those that have been assigned. */
    uint32_t *positions;
    uint64_t stream_size, chunk_size;
    uint32_t assigned; /* how many chunks have a position */
    uint32_t reused;   /* how many have passed their position on to a later chunk */
};

/* Whether a stream is long enough to gain from a map. */
bool chunk_map_is_useful(uint64_t stream_size);

/* Returns false if memory runs out. */
bool chunk_map_init(struct chunk_map *map, uint64_t stream_size, uint64_t chunk_size);
void chunk_map_free(struct chunk_map *map);

/* Assigns positions to the chunks that the copy needs next. The stream has been copied up to
 * `copied`, and written up to `written`. Returns how far the copy may go. */
uint64_t chunk_map_advance(struct chunk_map *map, uint64_t copied, uint64_t written);

/* The offset in the buffer of byte `at` of the stream. */
static inline uint64_t chunk_map_offset(const struct chunk_map *map, uint64_t at) {
    return map->positions[at / map->chunk_size] * map->chunk_size + at % map->chunk_size;
}
