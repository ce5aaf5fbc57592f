#include "daemon/transfer/chunk_map.h"
#include "tests/unit/support.h"

#define CHUNK (4 * MIB)

enum {
    MOST_CHUNKS = 300
};

/* Copies and writes a stream at random speeds, through a buffer that records which chunk each
 * position holds. Returns how many positions were touched. */
static uint64_t run(uint64_t stream_size, uint64_t most_written_at_once) {
    uint64_t holds[MOST_CHUNKS], count = divide_up(stream_size, CHUNK);
    uint64_t copied = 0, written = 0, touched = 0;
    struct chunk_map map;
    ck_assert(chunk_map_init(&map, stream_size, CHUNK));
    while (written < count) {
        uint64_t limit = chunk_map_advance(&map, MIN(copied * CHUNK, stream_size), written * CHUNK);
        ck_assert_msg(limit > copied * CHUNK || limit == stream_size, "the copy has to wait");
        for (uint64_t more = 1 + draw(3); more-- && copied * CHUNK < limit; copied++) {
            uint64_t offset = chunk_map_offset(&map, copied * CHUNK);
            ck_assert_uint_le(offset + MIN(CHUNK, stream_size - copied * CHUNK), stream_size);
            holds[offset / CHUNK] = copied;
            touched = MAX(touched, offset / CHUNK + 1);
        }
        uint64_t more = copied == count ? count : draw(most_written_at_once + 1);
        for (; more-- && written < copied; written++)
            ck_assert_uint_eq(holds[chunk_map_offset(&map, written * CHUNK) / CHUNK], written);
    }
    chunk_map_free(&map);
    return touched;
}

START_TEST(no_chunk_is_overwritten_before_it_is_written) {
    seed(_i);
    for (int round = 0; round < 200; round++)
        run(1 + draw(MOST_CHUNKS * CHUNK), draw(8));
}
END_TEST

START_TEST(only_what_storage_lags_behind_is_touched) {
    seed(_i);
    ck_assert_uint_le(run(MOST_CHUNKS * CHUNK, 1000), 20);
    ck_assert_uint_eq(run(MOST_CHUNKS * CHUNK, 0), MOST_CHUNKS);
}
END_TEST

SUITE("chunk_map", {&no_chunk_is_overwritten_before_it_is_written, 2},
      {&only_what_storage_lags_behind_is_touched, 2})
