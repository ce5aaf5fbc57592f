#include <unistd.h>

#include "common/base/hash.h"
#include "common/export/export.h"
#include "common/repo/open.h"
#include "dcp.h"
#include "tests/unit/checkpoint.h"
#include "tests/unit/faulty.h"

static int export_to(struct store *from, struct store *out, bool faulty, uint64_t file_size) {
    Pb__Folder folder = PB__FOLDER__INIT;
    Pb__Export options = PB__EXPORT__INIT;
    folder.file_mode = 0600;
    options.out = &folder;
    options.max_file_size = file_size;
    struct export *export;
    struct checkpoint_index *checkpoint_index;
    MUST(export_new(&options, dup(posix_store_descriptor(out)), -1, &export, &err));
    MUST(checkpoint_open(from, NULL, &checkpoint_index, &err));
    if (faulty) {
        store_unref(export->out);
        export->out = faulty_store(out);
    }
    int r = export_run(export, from, checkpoint_index, &err);
    checkpoint_index_unref(checkpoint_index);
    export_free(export);
    return r;
}

/* Of the files that a load would read. */
static uint64_t fingerprint(struct store *folder) {
    struct checkpoint_index *checkpoint_index;
    struct buffer bytes = {0};
    MUST(checkpoint_open(folder, NULL, &checkpoint_index, &err));
    for (size_t i = 0; i < checkpoint_index->files.count; i++)
        ck_assert_int_eq(store_read(folder, checkpoint_index->files.at[i].name, GIB, &bytes, NULL),
                         0);
    uint64_t hash = hash_short(buffer_span(&bytes));
    buffer_free(&bytes);
    checkpoint_index_unref(checkpoint_index);
    return hash;
}

START_TEST(an_export_that_fails_anywhere_leaves_the_old_or_the_new) {
    seed(_i);
    mode = _i % 3;
    /* The new files have the old ones' names, or others. */
    uint64_t file_size = _i / 3 ? GIB : 1;
    struct test_state state = {.tensor_count = 2,
                               .tensors = {{DCP_INT64, 2, {30, 7}}, {DCP_UINT8, 1, {999}}}};
    draw_sharding(&state, false);
    struct store *old = temporary_folder(), *new = temporary_folder(), *out = temporary_folder();
    MUST(save_state(&state, old, 1));
    MUST(save_state(&state, new, 2));
    MUST(export_to(new, out, false, file_size));
    uint64_t after = fingerprint(out);
    MUST(export_to(old, out, false, 1));
    uint64_t before = fingerprint(out);
    size_t files = count_files(out);

    unsigned outcomes[2] = {0};
    for (int nth = 1; countdown <= 0; nth++) {
        countdown = nth;
        int r = export_to(new, out, true, file_size);
        uint64_t found = fingerprint(out);
        ck_assert_msg(found == after || (found == before && r < 0), "operation %d", nth);
        outcomes[found == after]++;
        MUST(export_to(old, out, false, 1));
        ck_assert_uint_eq(count_files(out), files);
    }
    ck_assert(outcomes[0] > 5 && outcomes[1] > 1);
    test_state_free(&state);
    remove_folder(old);
    remove_folder(new);
    remove_folder(out);
}
END_TEST

SUITE("export", {&an_export_that_fails_anywhere_leaves_the_old_or_the_new, 6})
