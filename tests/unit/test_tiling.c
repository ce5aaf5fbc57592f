#include "common/tensor/tiling.h"
#include "dcp.h"
#include "tests/unit/support.h"

static int check_boxes(unsigned dims, const uint64_t *shape, const struct test_box *boxes,
                       size_t count) {
    struct layout layout = {0};
    struct leaf_index index = {0};
    vec_tiles tiles = {0};
    uint32_t leaf = add_leaf(&layout, "w", DCP_FLOAT32, dims, shape);
    for (uint32_t i = 0; i < count; i++)
        MUST(layout_add_shard(&layout, leaf, i, boxes[i].offset, boxes[i].extent, &err));
    ck_assert(leaf_index_build(&index, &layout) && tiles_collect(&tiles, &layout, &index, leaf));
    int r = tiles_check(&tiles, &layout, leaf, &err);
    vec_free(&tiles);
    leaf_index_free(&index);
    layout_free(&layout);
    return r;
}

static bool tiles_by_counting(unsigned dims, const uint64_t *shape, const vec_boxes *boxes) {
    uint8_t counts[6 * 6 * 6 * 6] = {0};
    for (size_t i = 0; i < boxes->count; i++) {
        bool replica = false;
        for (size_t j = 0; j < i; j++)
            replica |= memcmp(&boxes->at[i], &boxes->at[j], sizeof *boxes->at) == 0;
        struct box box = {dims, boxes->at[i].offset, boxes->at[i].extent};
        for (uint64_t n = 0; !replica && n < box_volume(box); n++)
            counts[element_index(box, shape, n)]++;
    }
    for (uint64_t n = 0; n < volume_of(shape, dims); n++)
        if (counts[n] != 1)
            return false;
    return true;
}

START_TEST(the_check_agrees_with_counting_each_element) {
    seed(_i);
    vec_boxes boxes = {0};
    unsigned verdicts[2] = {0};
    for (int round = 0; round < 1000; round++) {
        unsigned dims = 1 + (unsigned)draw(TEST_DIMS);
        uint64_t shape[TEST_DIMS];
        for (unsigned d = 0; d < dims; d++)
            shape[d] = 1 + draw(6);
        draw_tiling(&boxes, dims, shape);
        for (uint64_t changes = draw(4); changes; changes--) {
            struct test_box copy = boxes.at[draw(boxes.count)];
            if (draw(2))
                ck_assert(vec_push(&boxes, copy));
            /* Moving a box keeps the sum of the volumes, which is all that a weaker check would
             * test. */
            struct test_box *box = &boxes.at[draw(boxes.count)];
            uint64_t d = draw(dims);
            if (draw(2))
                box->offset[d] = draw(shape[d] - box->extent[d] + 1);
            else if (draw(2))
                box->extent[d] = draw(shape[d] - box->offset[d] + 1);
        }
        bool expected = tiles_by_counting(dims, shape, &boxes);
        ck_assert_int_eq(check_boxes(dims, shape, boxes.at, boxes.count) == 0, expected);
        verdicts[expected]++;
    }
    ck_assert(verdicts[0] > 100 && verdicts[1] > 100);
    vec_free(&boxes);
}
END_TEST

START_TEST(a_pinwheel_tiles_although_no_cut_divides_it) {
    const struct test_box boxes[] = {
        {{0, 0}, {1, 2}}, {{0, 2}, {2, 1}}, {{2, 1}, {1, 2}}, {{1, 0}, {2, 1}}, {{1, 1}, {1, 1}}};
    MUST(check_boxes(2, (uint64_t[]){3, 3}, boxes, 5));
    MUST_FAIL(check_boxes(2, (uint64_t[]){3, 3}, boxes, 4), "no rank holds element [1, 1]");
}
END_TEST

START_TEST(an_overlap_names_both_ranks) {
    const struct test_box boxes[] = {{{0}, {5}}, {{4}, {4}}};
    MUST_FAIL(check_boxes(1, (uint64_t[]){8}, boxes, 2),
              "'w' overlap at element [4]: rank 0 holds [5] at [0] and rank 1 holds [4] at [4]");
}
END_TEST

SUITE("tiling", {&the_check_agrees_with_counting_each_element, 4},
      {&a_pinwheel_tiles_although_no_cut_divides_it, 1}, {&an_overlap_names_both_ranks, 1})
