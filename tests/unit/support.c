#include "tests/unit/support.h"

struct error err;
static SRunner *runner;
static uint64_t random_state;

void add_suite(const char *name, const struct test *tests, size_t count) {
    Suite *suite = suite_create(name);
    TCase *cases = tcase_create(name);
    tcase_set_timeout(cases, 120);
    for (size_t i = 0; i < count; i++)
        tcase_add_loop_test(cases, *tests[i].test, 0, tests[i].seeds);
    suite_add_tcase(suite, cases);
    if (!runner)
        runner = srunner_create(NULL);
    srunner_add_suite(runner, suite);
}

int main(void) {
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed != 0;
}

void seed(int number) {
    random_state = (uint64_t)number;
}

/* SplitMix64 */
uint64_t draw(uint64_t bound) {
    uint64_t z = random_state += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return (z ^ (z >> 31)) % bound;
}

static void cut(vec_boxes *boxes, unsigned dims, struct test_box box, unsigned depth) {
    if (dims == 0 || depth == 0 || draw(6) == 0) {
        ck_assert(vec_push(boxes, box));
        return;
    }
    uint64_t d = draw(dims), at = draw(box.extent[d] + 1);
    struct test_box rest = box;
    box.extent[d] = at;
    rest.offset[d] += at;
    rest.extent[d] -= at;
    cut(boxes, dims, box, depth - 1);
    cut(boxes, dims, rest, depth - 1);
}

void draw_tiling(vec_boxes *boxes, unsigned dims, const uint64_t *shape) {
    struct test_box whole = {{0}, {0}};
    memcpy(whole.extent, shape, dims * sizeof *shape);
    boxes->count = 0;
    cut(boxes, dims, whole, 4);
}

uint32_t add_leaf(struct layout *layout, const char *name, unsigned type, unsigned dims,
                  const uint64_t *shape) {
    struct buffer path = {0};
    for (size_t length; *name; name += length + (name[length] == '/')) {
        length = strcspn(name, "/");
        path_append(&path, &(struct key){KEY_NAME, {(const uint8_t *)name, length}, 0});
    }
    uint32_t leaf = 0;
    MUST(layout_add_leaf(layout, buffer_span(&path), type, dims, shape, &leaf, &err));
    buffer_free(&path);
    return leaf;
}

uint64_t element_index(struct box box, const uint64_t *shape, uint64_t n) {
    uint64_t index = 0, stride = 1;
    for (unsigned d = box.dims; d--;) {
        index += (box.offset[d] + n % box.extent[d]) * stride;
        n /= box.extent[d];
        stride *= shape[d];
    }
    return index;
}
