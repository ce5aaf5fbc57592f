#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/storage/storage.h"

#define CALL(expression) checked(TEMP_FAILURE_RETRY(expression))

static _Atomic uint64_t direct_refusals;

uint64_t storage_direct_refusals(void) {
    return direct_refusals;
}

static long checked(long result) {
    return result < 0 ? -errno : result;
}

/* Whether most of a few samples are in the page cache. Linux says yes for a file that this user
 * may not write, which is then read through the cache. */
static bool is_cached(int file) {
    enum {
        SAMPLES = 16
    };
    struct stat found;
    size_t size = fstat(file, &found) == 0 ? (size_t)found.st_size : 0, cached = 0;
    uint8_t *mapped = mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED)
        return false;
    for (size_t i = 0; i < SAMPLES; i++) {
        uint8_t resident;
        size_t offset = round_down(size / SAMPLES * i, (uint64_t)getpagesize());
        cached += mincore(mapped + offset, 1, &resident) == 0 && resident & 1;
    }
    munmap(mapped, size);
    return cached > SAMPLES / 2;
}

static int open_with(int how, int folder, const char *name, unsigned flags, mode_t mode) {
    /* O_NONBLOCK: a named pipe in a file's place must not hang the daemon. */
    how |= O_CLOEXEC | (flags & OPEN_CREATE ? O_WRONLY | O_CREAT | O_EXCL : O_NONBLOCK);
    int file = (int)CALL(openat(folder, name, how, mode));
    if (file >= 0 && flags & OPEN_CACHED && is_cached(file))
        flags = 0;
    /* Set afterwards, since an open that refuses O_DIRECT leaves the new file behind. */
    if (file >= 0 && (!(flags & OPEN_DIRECT) || fcntl(file, F_SETFL, O_DIRECT) < 0)) {
        direct_refusals += (flags & OPEN_DIRECT) != 0;
        fcntl(file, F_SETFL, 0);
    }
    return file;
}

static int posix_open(int folder, const char *name, unsigned flags, mode_t mode) {
    return open_with(0, folder, name, flags, mode);
}

static int confined_open(int folder, const char *name, unsigned flags, mode_t mode) {
    return open_with(O_NOFOLLOW, folder, name, flags, mode);
}

static int posix_status(int file, struct file_status *status) {
    struct stat found;
    if (fstat(file, &found) < 0)
        return -errno;
    if (!S_ISREG(found.st_mode))
        return S_ISDIR(found.st_mode) ? -EISDIR : -EINVAL;
    status->size = (uint64_t)found.st_size;
    status->modified_ns =
        (uint64_t)found.st_mtim.tv_sec * 1000000000 + (uint64_t)found.st_mtim.tv_nsec;
    return 0;
}

static int posix_reserve(int file, uint64_t size) {
    /* Before it fails, fallocate() takes all that is free, and so fails other writers too. A file
     * system without it may compress, or may not know its size. */
    struct statvfs space;
    if (fstatvfs(file, &space) == 0 && space.f_blocks && space.f_frsize &&
        size / space.f_frsize > space.f_bfree && CALL(fallocate(file, 0, 0, 1)) == 0)
        return -ENOSPC;
    int r = (int)CALL(fallocate(file, 0, 0, (off_t)size));
    return r == -ENOSPC || r == -EDQUOT || r == -EFBIG ? r : 0;
}

/* Some file systems accept O_DIRECT and then refuse the transfer. */
static bool fall_back(int file, ssize_t result) {
    bool refused = result == -EINVAL || result == -EFAULT;
    direct_refusals += refused;
    return refused && fcntl(file, F_SETFL, 0) == 0;
}

static ssize_t posix_read(int file, void *data, size_t size, uint64_t offset) {
    ssize_t r = CALL(pread(file, data, size, (off_t)offset));
    return fall_back(file, r) ? CALL(pread(file, data, size, (off_t)offset)) : r;
}

static ssize_t posix_write(int file, const void *data, size_t size, uint64_t offset) {
    ssize_t r = CALL(pwrite(file, data, size, (off_t)offset));
    return fall_back(file, r) ? CALL(pwrite(file, data, size, (off_t)offset)) : r;
}

static int posix_truncate(int file, uint64_t size) {
    return (int)CALL(ftruncate(file, (off_t)size));
}

/* Never retried: a second fsync can succeed although the data is lost. */
static int posix_sync(int file) {
    return (int)checked(fsync(file));
}

static int posix_close(int file) {
    return (int)checked(close(file));
}

static int posix_rename(int folder, const char *from, const char *to) {
    return (int)CALL(renameat(folder, from, folder, to));
}

static int posix_remove(int folder, const char *name) {
    return (int)CALL(unlinkat(folder, name, 0));
}

static int posix_link(int folder, const char *from, const char *to) {
    return (int)CALL(linkat(folder, from, folder, to, 0));
}

static int posix_remove_folder(int folder, const char *name) {
    return (int)CALL(unlinkat(folder, name, AT_REMOVEDIR));
}

static int open_folder(int folder, const char *path) {
    return (int)CALL(openat(folder, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

static int posix_list(int folder, struct blobs *names) {
    int own = open_folder(folder, ".");
    if (own < 0)
        return own;
    DIR *stream = fdopendir(own);
    if (!stream) {
        close(own);
        return -ENOMEM;
    }
    int r = 0;
    while (r == 0) {
        errno = 0;
        const struct dirent *entry = readdir(stream);
        if (!entry) {
            r = -errno;
            break;
        }
        struct span name = {(const uint8_t *)entry->d_name, strlen(entry->d_name) + 1};
        r = blobs_add(names, name) ? 0 : -ENOMEM;
    }
    closedir(stream);
    return r;
}

static int posix_sync_folder(int folder, unsigned levels_up) {
    struct buffer path = {0};
    buffer_print(&path, ".");
    for (unsigned i = 0; i < levels_up; i++)
        buffer_print(&path, "/..");
    int own = path.failed ? -ENOMEM : open_folder(folder, buffer_text(&path));
    buffer_free(&path);
    if (own < 0)
        return own == -EACCES && levels_up ? 0 : own;
    int r = posix_sync(own);
    close(own);
    /* Network file systems that have nothing to sync in a folder say so with these. */
    return r == -EINVAL || r == -ENOTSUP || r == -ENOSYS || r == -EROFS ? 0 : r;
}

static int posix_lock(int folder) {
    int own = open_folder(folder, ".");
    /* Any other failure means a file system without locks, which has to do without. */
    if (own >= 0 && flock(own, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK) {
        close(own);
        return -EAGAIN;
    }
    return own;
}

static int posix_open_folder(int folder, const char *name, unsigned flags, mode_t mode) {
    if (flags & OPEN_CREATE && mkdirat(folder, name, mode) < 0 && errno != EEXIST)
        return -errno;
    return (int)CALL(
        openat(folder, name,
               O_RDONLY | O_DIRECTORY | O_CLOEXEC | (flags & OPEN_NO_LINK ? O_NOFOLLOW : 0)));
}

static int confined_open_folder(int folder, const char *name, unsigned flags, mode_t mode) {
    return posix_open_folder(folder, name, flags | OPEN_NO_LINK, mode);
}

static int posix_lock_file(int folder, const char *name, unsigned flags, mode_t mode) {
    int how = (flags & LOCK_ALONE ? O_RDWR : O_RDONLY) | (flags & LOCK_CREATE ? O_CREAT : 0);
    int file = (int)CALL(openat(folder, name, how | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, mode));
    if (file >= 0 && flock(file, (flags & LOCK_ALONE ? LOCK_EX : LOCK_SH) | LOCK_NB) < 0 &&
        errno == EWOULDBLOCK) {
        close(file);
        return -EAGAIN;
    }
    return file;
}

static int posix_duplicate(int folder) {
    return (int)checked(fcntl(folder, F_DUPFD_CLOEXEC, 0));
}

static bool posix_is_same(int folder, int other) {
    struct stat a, b;
    return fstat(folder, &a) == 0 && fstat(other, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

static int posix_touch(int folder, const char *name) {
    return (int)CALL(utimensat(folder, name, NULL, AT_SYMLINK_NOFOLLOW));
}

#define ALL_BUT_OPEN                                                                              \
    .status = posix_status, .reserve = posix_reserve, .read = posix_read, .write = posix_write,   \
    .truncate = posix_truncate, .sync = posix_sync, .close = posix_close, .rename = posix_rename, \
    .remove = posix_remove, .list = posix_list, .sync_folder = posix_sync_folder,                 \
    .lock = posix_lock, .link = posix_link, .remove_folder = posix_remove_folder,                 \
    .lock_file = posix_lock_file, .duplicate = posix_duplicate, .is_same = posix_is_same,         \
    .touch = posix_touch

const struct storage storage_posix = {
    .open = posix_open, .open_folder = posix_open_folder, ALL_BUT_OPEN};
const struct storage storage_confined = {
    .open = confined_open, .open_folder = confined_open_folder, ALL_BUT_OPEN};
