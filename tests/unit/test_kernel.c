#include "common/copy/crc.h"
#include "common/copy/kernel.h"
#include "tests/unit/support.h"

START_TEST(every_kernel_copies_exactly_at_any_alignment) {
    enum {
        ROOM = 70000,
        EDGE = 128
    };
    static uint8_t from[ROOM + 2 * EDGE], to[sizeof from], expected[sizeof from];
    seed(_i);
    for (size_t i = 0; i < sizeof from; i++)
        from[i] = (uint8_t)(1 + draw(255));
    for (const struct copy_kernel *kernel = copy_kernels; kernel->name; kernel++) {
        for (int round = 0; kernel->usable() && round < 300; round++) {
            size_t size = draw(round % 2 ? ROOM : 2000), source = draw(EDGE), target = draw(EDGE);
            memset(to, 0, sizeof to);
            memset(expected, 0, sizeof expected);
            memcpy(expected + target, from + source, size);
            kernel->copy(to + target, from + source, size);
            copy_fence();
            ck_assert_msg(memcmp(to, expected, sizeof to) == 0, "%s, %zu bytes", kernel->name,
                          size);
        }
    }
}
END_TEST

START_TEST(a_copy_that_sums_gives_the_checksum_of_its_bytes) {
    static _Alignas(64) uint8_t from[(1 << 18) + 64], to[sizeof from];
    seed(_i);
    for (size_t i = 0; i < sizeof from; i++)
        from[i] = (uint8_t)(1 + draw(255));
    for (const struct copy_kernel *kernel = copy_kernels; kernel->name; kernel++) {
        for (int round = 0; kernel->copy_with_checksum && kernel->usable() && round < 30; round++) {
            struct span source = {from + draw(64),
                                  round ? draw(round % 2 ? 1 << 18 : 500) : 1 << 18};
            uint8_t *target = to + draw(64);
            memset(to, 0, sizeof to);
            ck_assert_uint_eq(kernel->copy_with_checksum(target, source.data, source.size),
                              checksum_of(source));
            copy_fence();
            ck_assert(memcmp(target, source.data, source.size) == 0 && target[source.size] == 0);
        }
    }
}
END_TEST

SUITE("kernel", {&every_kernel_copies_exactly_at_any_alignment, 1},
      {&a_copy_that_sums_gives_the_checksum_of_its_bytes, 1})
