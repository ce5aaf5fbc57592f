/* What the unit tests share: seeded randomness, and ways to build layouts. */
#pragma once

#include <check.h>

#include "common/tensor/layout.h"

/* Registers a file's tests. Each runs `seeds` times, with _i as its seed. */
struct test {
    const TTest *const *test;
    int seeds;
};
void add_suite(const char *name, const struct test *tests, size_t count);
#define SUITE(name, ...)                                            \
    __attribute__((constructor)) static void add_this_suite(void) { \
        static const struct test tests[] = {__VA_ARGS__};           \
        add_suite(name, tests, COUNT_OF(tests));                    \
    }

extern struct error err;
#define MUST(call) ck_assert_msg((call) >= 0, "%s", err.message)
#define MUST_FAIL(call, words) \
    ck_assert_msg((call) < 0 && strstr(err.message, words), "not '%s' but: %s", words, err.message)

void seed(int number);
/* Returns a random number from 0 up to, but not including, `bound`. */
uint64_t draw(uint64_t bound);

enum {
    TEST_DIMS = 4
};

struct test_box {
    uint64_t offset[TEST_DIMS], extent[TEST_DIMS];
};
typedef VEC(struct test_box) vec_boxes;

/* Cuts the whole of a shape into random boxes, some of them empty. */
void draw_tiling(vec_boxes *boxes, unsigned dims, const uint64_t *shape);

/* Slashes in `name` separate the keys. Returns the leaf, whether or not it is new. */
uint32_t add_leaf(struct layout *layout, const char *name, unsigned type, unsigned dims,
                  const uint64_t *shape);

/* Returns the row-major position within `shape` of the box's nth element. */
uint64_t element_index(struct box box, const uint64_t *shape, uint64_t n);
