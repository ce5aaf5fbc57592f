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

START_TEST(the_blocks_between_long_rows_are_skipped) {
    seed(_i);
    struct test_state state = {.tensor_count = 1, .tensors = {{DCP_INT64, 3, {2, 2, 120000}}}};
    save_and_reshard(&state);
}
END_TEST

SUITE("load_plan", {&any_sharding_loads_as_any_other, 20},
      {&the_blocks_between_long_rows_are_skipped, 10})
