#include "common/copy/crc.h"
#include "tests/unit/support.h"

START_TEST(the_checksum_is_that_of_rfc_3720) {
    uint8_t bytes[32] = {0};
    ck_assert_uint_eq(checksum_of((struct span){bytes, sizeof bytes}), 0x8a9136aa);
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)i;
    ck_assert_uint_eq(checksum_of((struct span){bytes, sizeof bytes}), 0x46dd794e);
    ck_assert_uint_eq(checksum_of(span_of("123456789")), 0xe3069283);
}
END_TEST

START_TEST(sums_agree_at_any_length_and_join) {
    static uint8_t bytes[100000];
    seed(_i);
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)draw(256);
    for (int round = 0; round < 100; round++) {
        size_t begin = draw(64), size = draw(round % 2 ? sizeof bytes - begin : 100);
        size_t cut = draw(size + 1);
        uint32_t start = (uint32_t)draw(UINT32_MAX);
        struct span all = {bytes + begin, size};
        uint32_t whole = crc_extend_portable(start, all);
        ck_assert_uint_eq(crc_extend(start, all), whole);
        ck_assert_uint_eq(crc_skip(crc_extend(start, (struct span){all.data, cut}), size - cut) ^
                              crc_extend(0, span_from(all, cut)),
                          whole);
    }
}
END_TEST

SUITE("crc", {&the_checksum_is_that_of_rfc_3720, 1}, {&sums_agree_at_any_length_and_join, 2})
