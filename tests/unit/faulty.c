#include "tests/unit/faulty.h"

#include <check.h>

enum fault_mode mode;
int countdown;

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

size_t count_files(struct folder folder) {
    struct blobs names = {0};
    ck_assert_int_eq(storage_posix.list(folder.descriptor, &names), 0);
    size_t count = blobs_count(&names);
    blobs_free(&names);
    return count;
}

static int faulty_link(int folder, const char *from, const char *to) {
    return FAULTY(link(folder, from, to));
}

struct storage faulty_storage(void) {
    struct storage faulty = storage_posix;
    faulty.open = faulty_open;
    faulty.write = faulty_write;
    faulty.truncate = faulty_truncate;
    faulty.sync = faulty_sync;
    faulty.rename = faulty_rename;
    faulty.remove = faulty_remove;
    faulty.sync_folder = faulty_sync_folder;
    faulty.link = faulty_link;
    return faulty;
}
