#include "tests/unit/faulty.h"

#include <check.h>
#include <unistd.h>

enum fault_mode mode;
int countdown;

static bool fails(void) {
    return --countdown == 0 || (countdown < 0 && mode == CRASH);
}

#define FAULTY(call)                                                                   \
    (!fails()                                                 ? linux_file_system.call \
     : mode == FAIL_AFTER_DOING && linux_file_system.call < 0 ? -ENOENT                \
                                                              : -EIO)

static int faulty_open(int folder, const char *name, unsigned flags, mode_t file_mode) {
    return fails() ? -EIO : linux_file_system.open(folder, name, flags, file_mode);
}

static ssize_t faulty_write(int file, const void *data, size_t size, uint64_t offset) {
    return FAULTY(write(file, data, MIN(size, 2 * BULK_ALIGNMENT), offset));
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

size_t count_files(struct store *folder) {
    struct blobs names = {0};
    ck_assert_int_eq(store_list(folder, &names), 0);
    size_t count = blobs_count(&names);
    blobs_free(&names);
    return count;
}

static int faulty_link(int from_folder, const char *from, int folder, const char *to) {
    return FAULTY(link(from_folder, from, folder, to));
}

static void skip_pause(unsigned ms) {
    (void)ms;
}

struct store *faulty_store(struct store *folder) {
    static struct file_system faulty;
    faulty = linux_file_system;
    faulty.pause = skip_pause;
    faulty.open = faulty_open;
    faulty.write = faulty_write;
    faulty.truncate = faulty_truncate;
    faulty.sync = faulty_sync;
    faulty.rename = faulty_rename;
    faulty.remove = faulty_remove;
    faulty.sync_folder = faulty_sync_folder;
    faulty.link = faulty_link;
    struct posix_options options = {.file_mode = 0600, .file_system = &faulty};
    return posix_store_new(dup(posix_store_descriptor(folder)), folder->path, options);
}
