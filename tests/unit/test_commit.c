#include "tests/unit/checkpoint.h"
#include "tests/unit/faulty.h"

START_TEST(an_overwrite_that_fails_anywhere_leaves_the_old_or_the_new) {
    seed(_i / 3);
    mode = _i % 3;

    struct test_state state = {0};
    draw_tensors(&state, 2000);
    draw_sharding(&state, false);
    struct store *folder = temporary_folder(), *troubled = faulty_store(folder);
    MUST(save_state(&state, folder, 1));
    size_t files = count_files(folder);
    unsigned outcomes[3] = {0};
    for (int nth = 1; countdown <= 0; nth++) {
        countdown = nth;
        int saved = save_state(&state, troubled, 2), found = load_state(&state, folder);
        ck_assert_msg(found == 2 || (found == 1 && saved < 0), "operation %d: %s", nth,
                      err.message);
        outcomes[found]++;
        /* The next save works, and clears away whatever was left. */
        MUST(save_state(&state, folder, 1));
        ck_assert_uint_eq(count_files(folder), files);
    }
    ck_assert(outcomes[1] > 5 && outcomes[2] > 1);
    test_state_free(&state);
    store_unref(troubled);
    remove_folder(folder);
}
END_TEST

SUITE("commit", {&an_overwrite_that_fails_anywhere_leaves_the_old_or_the_new, 6})
