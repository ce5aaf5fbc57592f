#include "tests/unit/checkpoint.h"

/* Storage whose nth operation fails. After a crash, every later one fails too. */
static enum {
    FAIL_ONCE,
    CRASH,
    FAIL_AFTER_DOING
} mode;
static int countdown;

static bool fails(void) {
    return --countdown == 0 || (countdown < 0 && mode == CRASH);
}

#define FAULTY(call)                                                           \
    (!fails()                                             ? storage_posix.call \
     : mode == FAIL_AFTER_DOING && storage_posix.call < 0 ? -ENOENT            \
                                                          : -EIO)

static int faulty_open(int folder, const char *name, unsigned flags, mode_t file_mode) {
    return fails() ? -EIO : storage_posix.open(folder, name, flags, file_mode);
}

static ssize_t faulty_write(int file, const void *data, size_t size, uint64_t offset) {
    return FAULTY(write(file, data, MIN(size, 2 * DIRECT_ALIGNMENT), offset));
}

static int faulty_truncate(int file, uint64_t size) {
    return FAULTY(truncate(file, size));
}

static int faulty_sync(int file) {
    return FAULTY(sync(file));
}

static int faulty_rename(int folder, const char *from, const char *to) {
    return FAULTY(rename(folder, from, to));
}

static int faulty_remove(int folder, const char *name) {
    return FAULTY(remove(folder, name));
}

static int faulty_sync_folder(int folder, unsigned levels_up) {
    return FAULTY(sync_folder(folder, levels_up));
}

static size_t count_files(struct folder folder) {
    struct blobs names = {0};
    ck_assert_int_eq(storage_posix.list(folder.descriptor, &names), 0);
    size_t count = blobs_count(&names);
    blobs_free(&names);
    return count;
}

START_TEST(an_overwrite_that_fails_anywhere_leaves_the_old_or_the_new) {
    seed(_i / 3);
    mode = _i % 3;
    struct storage faulty = storage_posix;
    faulty.open = faulty_open;
    faulty.write = faulty_write;
    faulty.truncate = faulty_truncate;
    faulty.sync = faulty_sync;
    faulty.rename = faulty_rename;
    faulty.remove = faulty_remove;
    faulty.sync_folder = faulty_sync_folder;

    struct test_state state = {0};
    draw_tensors(&state, 2000);
    draw_sharding(&state, false);
    struct folder folder = temporary_folder(),
                  troubled = {&faulty, folder.descriptor, folder.path, NULL};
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
    remove_folder(folder);
}
END_TEST

SUITE("commit", {&an_overwrite_that_fails_anywhere_leaves_the_old_or_the_new, 6})
