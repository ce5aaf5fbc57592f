#include "common/plan/load_plan.h"
#include "dcp.h"
#include "tests/unit/checkpoint.h"

static void save_and_reshard(struct test_state *state) {
    struct store *folder = temporary_folder();
    draw_sharding(state, false);
    MUST(save_state(state, folder, 7));
    for (int i = 0; i < 3; i++) {
        draw_sharding(state, i > 0);
        ck_assert_msg(load_state(state, folder) == 7, "%s", err.message);
    }
    test_state_free(state);
    remove_folder(folder);
}

START_TEST(any_sharding_loads_as_any_other) {
    seed(_i);
    for (int round = 0; round < 10; round++) {
        struct test_state state = {0};
        draw_tensors(&state, round ? 500 : 200000);
        save_and_reshard(&state);
    }
}
END_TEST

START_TEST(long_rows_load_under_any_sharding) {
    seed(_i);
    struct test_state state = {.tensor_count = 1, .tensors = {{DCP_INT64, 3, {2, 2, 120000}}}};
    save_and_reshard(&state);
}
END_TEST

enum {
    ROWS = 5,
    BLOCKS_IN_ROW = 4,
};

static void add_matrix(struct layout *layout) {
    struct buffer path = {0};
    uint32_t leaf;
    path_append(&path, &(struct key){KEY_NAME, span_of("w"), 0});
    uint64_t shape[] = {ROWS, BLOCKS_IN_ROW * BLOCK_SIZE_DEFAULT};
    ck_assert_int_eq(layout_add_leaf(layout, buffer_span(&path), DCP_UINT8, 2, shape, &leaf, &err),
                     1);
    buffer_free(&path);
}

/* A checkpoint whose only file is a matrix of bytes, with BLOCKS_IN_ROW blocks in each row. */
static struct checkpoint_index *stored_matrix(void) {
    struct checkpoint_index *stored = checkpoint_index_new();
    stored->block_size = BLOCK_SIZE_DEFAULT;
    add_matrix(&stored->layout);
    struct box whole = {2, (uint64_t[]){0, 0}, layout_shape(&stored->layout, 0)};
    MUST(checkpoint_index_add_file(stored, span_of("file"), box_volume(whole), &err));
    MUST(checkpoint_index_add_shard(stored, 0, whole, (struct place){0, 0}, &err));
    MUST(checkpoint_index_finish(stored, &err));
    return stored;
}

/* The rank wants columns that lie within one block of each row, so it reads one block a row. */
START_TEST(the_blocks_between_long_rows_are_skipped) {
    seed(_i);
    const uint64_t block = BLOCK_SIZE_DEFAULT;
    uint64_t column_block = draw(BLOCKS_IN_ROW), start = draw(block),
             width = 1 + draw(block - start);
    struct layout wanted = {0};
    add_matrix(&wanted);
    MUST(layout_add_shard(&wanted, 0, 0, (uint64_t[]){0, column_block * block + start},
                          (uint64_t[]){ROWS, width}, &err));

    struct checkpoint_index *stored = stored_matrix();
    struct rank_load rank = {.wanted = &wanted};
    struct load_plan plan = {0};
    MUST(load_plan_build(&plan, stored, NULL, &rank, 1, &err));

    ck_assert_uint_eq(plan.stream_size, ROWS * block);
    ck_assert_uint_eq(plan.segments.count, ROWS);
    for (uint64_t row = 0; row < ROWS; row++) {
        ck_assert_uint_eq(plan.segments.at[row].file_offset,
                          (row * BLOCKS_IN_ROW + column_block) * block);
        ck_assert_uint_eq(plan.segments.at[row].size, block);
    }
    load_plan_free(&plan);
    rank_load_free(&rank);
    checkpoint_index_unref(stored);
    layout_free(&wanted);
}
END_TEST

SUITE("load_plan", {&any_sharding_loads_as_any_other, 20}, {&long_rows_load_under_any_sharding, 10},
      {&the_blocks_between_long_rows_are_skipped, 10})
