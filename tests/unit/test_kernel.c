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

SUITE("kernel", {&every_kernel_copies_exactly_at_any_alignment, 1})
