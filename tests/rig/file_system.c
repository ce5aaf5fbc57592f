/* Takes the place of the system calls under the POSIX store, which it wraps. Any call can be
 * trapped. If the test has made a file "journal", each call that changes something appends a line
 * to it: its name, the inode of its file, the path of its folder, two names, a number and its bytes
 * in hexadecimal. */
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/store/file_system.h"
#include "tests/rig/trap.h"

/* common/store/file_system.c, compiled under this name. */
extern const struct file_system real_file_system;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int journal = -1;

__attribute__((constructor)) static void open_journal(void) {
    journal = rig_open("journal", O_WRONLY | O_APPEND);
}

struct entry {
    const char *call;
    int file, folder; /* or 0 */
    const char *name, *other;
    uint64_t number;
    struct span bytes;
};

/* Several daemons may share a journal. The pause lets a trainer that has been answered too early
 * note that before the change that it should have waited for. */
static void begin_change(void) {
    if (journal < 0)
        return;
    usleep(2000);
    pthread_mutex_lock(&mutex);
    flock(journal, LOCK_EX);
}

static void write_entry(struct entry entry) {
    char link[32], path[PATH_MAX] = "";
    struct stat status = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", entry.folder);
    if ((entry.folder && readlink(link, path, sizeof path - 1) < 0) ||
        (entry.file && fstat(entry.file, &status) < 0))
        abort();
    struct buffer line = {0};
    buffer_print(&line, "%s\t%lu\t%s\t%s\t%s\t%lu\t", entry.call, status.st_ino, path,
                 entry.name ? entry.name : "", entry.other ? entry.other : "", entry.number);
    for (size_t i = 0; i < 2 * entry.bytes.size; i++)
        buffer_add(&line, &"0123456789abcdef"[entry.bytes.data[i / 2] >> (i % 2 ? 0 : 4) & 15], 1);
    buffer_print(&line, "\n");
    if (write(journal, line.at, line.count) != (ssize_t)line.count)
        abort();
    buffer_free(&line);
}

static long end_change(long result, struct entry entry) {
    if (journal < 0)
        return result;
    if (result >= 0)
        write_entry(entry);
    flock(journal, LOCK_UN);
    pthread_mutex_unlock(&mutex);
    return result;
}

/* The body of a call that changes nothing, and of one that does. */
#define LOOK(call, ...)                            \
    const struct trap *trap = trap_strikes(#call); \
    return trap ? -trap->code : real_file_system.call(__VA_ARGS__)
#define CHANGE(call, arguments, ...)                        \
    const struct trap *trap = trap_strikes(#call);          \
    if (trap && !trap->after_doing)                         \
        return -trap->code;                                 \
    begin_change();                                         \
    int result = real_file_system.call arguments;           \
    end_change(result, (struct entry){#call, __VA_ARGS__}); \
    return trap ? -trap->code : result

static int create(int folder, const char *name, unsigned flags, mode_t mode) {
    const struct trap *trap = trap_strikes("create");
    if (trap)
        return -trap->code;
    begin_change();
    int file = real_file_system.open(folder, name, flags, mode);
    return (int)end_change(file, (struct entry){"create", file, folder, .name = name});
}

static int rigged_open(int folder, const char *name, unsigned flags, mode_t mode) {
    if (flags & OPEN_CREATE)
        return create(folder, name, flags, mode);
    LOOK(open, folder, name, flags, mode);
}

static int rigged_status(int file, struct object_status *status) {
    LOOK(status, file, status);
}

static int rigged_reserve(int file, uint64_t size) {
    CHANGE(reserve, (file, size), .file = file, .number = size);
}

static ssize_t rigged_read(int file, void *data, size_t size, uint64_t offset) {
    const struct trap *trap = trap_strikes("read");
    if (trap && trap->code)
        return -trap->code;
    return real_file_system.read(file, data, trap ? size / 3 + 1 : size, offset);
}

static ssize_t rigged_write(int file, const void *data, size_t size, uint64_t offset) {
    const struct trap *trap = trap_strikes("write");
    if (trap && trap->code && !trap->after_doing)
        return -trap->code;
    begin_change();
    ssize_t put = real_file_system.write(file, data, trap ? size / 3 + 1 : size, offset);
    end_change(put, (struct entry){"write", file, .number = offset, .bytes = {data, (size_t)put}});
    return trap && trap->code ? -trap->code : put;
}

static int rigged_truncate(int file, uint64_t size) {
    CHANGE(truncate, (file, size), .file = file, .number = size);
}

static int rigged_sync(int file) {
    CHANGE(sync, (file), .file = file);
}

static int rigged_close(int file) {
    int r = real_file_system.close(file);
    const struct trap *trap = trap_strikes("close");
    return trap ? -trap->code : r;
}

static int rigged_rename(int folder, const char *from, const char *to) {
    CHANGE(rename, (folder, from, to), .folder = folder, .name = from, .other = to);
}

static int rigged_link(int from_folder, const char *from, int folder, const char *to) {
    struct stat source = {0};
    fstatat(from_folder, from, &source, 0);
    CHANGE(link, (from_folder, from, folder, to), .folder = folder, .name = from, .other = to,
           .number = source.st_ino);
}

static int rigged_remove(int folder, const char *name) {
    CHANGE(remove, (folder, name), .folder = folder, .name = name);
}

static int rigged_remove_folder(int folder, const char *name) {
    CHANGE(remove_folder, (folder, name), .folder = folder, .name = name);
}

static int rigged_list(int folder, struct blobs *names) {
    LOOK(list, folder, names);
}

static int rigged_sync_folder(int folder, unsigned levels_up) {
    CHANGE(sync_folder, (folder, levels_up), .folder = folder, .number = levels_up);
}

static int rigged_open_folder(int folder, const char *name, unsigned flags) {
    LOOK(open_folder, folder, name, flags);
}

static int rigged_make_folder(int folder, const char *name, mode_t mode) {
    LOOK(make_folder, folder, name, mode);
}

static int rigged_touch(int folder, const char *name) {
    LOOK(touch, folder, name);
}

static bool rigged_try_lock(int file, bool exclusive) {
    return real_file_system.try_lock(file, exclusive);
}

static void rigged_refresh(int folder, const char *name) {
    real_file_system.refresh(folder, name);
}

static void rigged_pause(unsigned ms) {
    real_file_system.pause(ms);
}

const struct file_system linux_file_system = {
    .open = rigged_open,
    .status = rigged_status,
    .reserve = rigged_reserve,
    .read = rigged_read,
    .write = rigged_write,
    .truncate = rigged_truncate,
    .sync = rigged_sync,
    .close = rigged_close,
    .try_lock = rigged_try_lock,
    .rename = rigged_rename,
    .link = rigged_link,
    .remove = rigged_remove,
    .touch = rigged_touch,
    .refresh = rigged_refresh,
    .open_folder = rigged_open_folder,
    .make_folder = rigged_make_folder,
    .remove_folder = rigged_remove_folder,
    .list = rigged_list,
    .sync_folder = rigged_sync_folder,
    .pause = rigged_pause,
};
