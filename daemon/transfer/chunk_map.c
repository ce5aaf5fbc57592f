#include "daemon/transfer/chunk_map.h"

#include "common/base/vec.h"

/* Enough to keep all of a rank's threads busy between two reports of its progress. */
#define AHEAD_OF_COPY (48 * MIB)

bool chunk_map_is_useful(uint64_t stream_size) {
    return stream_size > 2 * AHEAD_OF_COPY;
}

bool chunk_map_init(struct chunk_map *map, uint64_t stream_size, uint64_t chunk_size) {
    *map = (struct chunk_map){
        .positions = new_array(divide_up(stream_size, chunk_size), sizeof *map->positions),
        .stream_size = stream_size,
        .chunk_size = chunk_size};
    return map->positions;
}

void chunk_map_free(struct chunk_map *map) {
    free(map->positions);
    map->positions = NULL;
}

uint64_t chunk_map_advance(struct chunk_map *map, uint64_t copied, uint64_t written) {
    uint64_t needed = divide_up(MIN(copied + AHEAD_OF_COPY, map->stream_size), map->chunk_size);
    /* The pipeline skips the padding between files before the copy has passed it. */
    uint64_t finished = MIN(copied, written) / map->chunk_size;
    for (; map->assigned < needed; map->assigned++)
        map->positions[map->assigned] =
            map->reused < finished ? map->positions[map->reused++] : map->assigned - map->reused;
    return MIN(map->assigned * map->chunk_size, map->stream_size);
}
