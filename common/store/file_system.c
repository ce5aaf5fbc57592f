#include "common/store/file_system.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define CALL(expression) checked(TEMP_FAILURE_RETRY(expression))

static _Atomic uint64_t direct_refusals;

uint64_t file_system_direct_refusals(void) {
    return direct_refusals;
}

static long checked(long result) {
    return result < 0 ? -errno : result;
}

/* Whether most of a few sampled pages are in the page cache. Linux reports every page as cached for
 * a file that this user may not write, so such a file is read through the cache. */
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

static int linux_open(int folder, const char *name, unsigned flags, mode_t mode) {
    /* O_NONBLOCK keeps a named pipe in a file's place from hanging the daemon. */
    int how = O_CLOEXEC | (flags & OPEN_CREATE ? O_WRONLY | O_CREAT | O_EXCL : O_NONBLOCK) |
              (flags & OPEN_NO_LINK ? O_NOFOLLOW : 0) | (flags & OPEN_WRITABLE ? O_RDWR : 0);
    int file = (int)CALL(openat(folder, name, how, mode));
    if (file >= 0 && flags & OPEN_CACHED && is_cached(file))
        flags = 0;
    /* O_DIRECT is set afterwards, since an open() that refuses it leaves the new file behind. */
    if (file >= 0 && (!(flags & OPEN_DIRECT) || fcntl(file, F_SETFL, O_DIRECT) < 0)) {
        direct_refusals += (flags & OPEN_DIRECT) != 0;
        fcntl(file, F_SETFL, 0);
    }
    return file;
}

/* Forces a fresh status, since a cached size may be that of the file which this one has
 * replaced. */
static int linux_status(int file, struct object_status *status) {
    struct statx found;
    if (statx(file, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_TYPE | STATX_SIZE | STATX_MTIME,
              &found) < 0)
        return -errno;
    if (!S_ISREG(found.stx_mode))
        return S_ISDIR(found.stx_mode) ? -EISDIR : -EINVAL;
    status->size = found.stx_size;
    status->modified_ns = (uint64_t)found.stx_mtime.tv_sec * 1000000000 + found.stx_mtime.tv_nsec;
    return 0;
}

static int linux_reserve(int file, uint64_t size) {
    /* Check the free space first, because a failing fallocate() takes all that is free, and so
     * fails other writers too. A file system without fallocate() may compress or may not know its
     * size, so its free space proves nothing. */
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

static ssize_t linux_read(int file, void *data, size_t size, uint64_t offset) {
    ssize_t r = CALL(pread(file, data, size, (off_t)offset));
    return fall_back(file, r) ? CALL(pread(file, data, size, (off_t)offset)) : r;
}

static ssize_t linux_write(int file, const void *data, size_t size, uint64_t offset) {
    ssize_t r = CALL(pwrite(file, data, size, (off_t)offset));
    return fall_back(file, r) ? CALL(pwrite(file, data, size, (off_t)offset)) : r;
}

static int linux_truncate(int file, uint64_t size) {
    return (int)CALL(ftruncate(file, (off_t)size));
}

/* fsync() is never retried, because a second call can succeed although the data is lost. */
static int linux_sync(int file) {
    return (int)checked(fsync(file));
}

static int linux_close(int file) {
    return (int)checked(close(file));
}

static int linux_rename(int folder, const char *from, const char *to) {
    return (int)CALL(renameat(folder, from, folder, to));
}

static int linux_remove(int folder, const char *name) {
    return (int)CALL(unlinkat(folder, name, 0));
}

static int linux_link(int from_folder, const char *from, int folder, const char *to) {
    return (int)CALL(linkat(from_folder, from, folder, to, 0));
}

static int linux_remove_folder(int folder, const char *name) {
    return (int)CALL(unlinkat(folder, name, AT_REMOVEDIR));
}

static int linux_make_folder(int folder, const char *name, mode_t mode) {
    return (int)CALL(mkdirat(folder, name, mode));
}

static int linux_open_folder(int folder, const char *name, unsigned flags) {
    return (int)CALL(
        openat(folder, name,
               O_RDONLY | O_DIRECTORY | O_CLOEXEC | (flags & OPEN_NO_LINK ? O_NOFOLLOW : 0)));
}

static bool is_listed(int folder, const struct dirent *entry) {
    if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0)
        return false;
    char target;
    struct stat status;
    bool link = entry->d_type == DT_LNK ||
                (entry->d_type == DT_UNKNOWN && readlinkat(folder, entry->d_name, &target, 1) >= 0);
    return !link || fstatat(folder, entry->d_name, &status, 0) == 0 || errno != ENOENT;
}

/* Opening the folder anew makes a network file system check its cached listing. */
static int linux_list(int folder, struct blobs *names) {
    int own = linux_open_folder(folder, ".", 0);
    if (own < 0)
        return own;
    DIR *stream = fdopendir(own);
    if (!stream) {
        int r = -errno;
        close(own);
        return r;
    }
    int r = 0;
    while (r == 0) {
        errno = 0;
        const struct dirent *entry = readdir(stream);
        if (!entry) {
            r = -errno;
            break;
        }
        if (is_listed(own, entry) && !listing_add(names, entry->d_name))
            r = -ENOMEM;
    }
    closedir(stream);
    return r;
}

static int linux_sync_folder(int folder, unsigned levels_up) {
    struct buffer path = {0};
    buffer_print(&path, ".");
    for (unsigned i = 0; i < levels_up; i++)
        buffer_print(&path, "/..");
    int own = path.failed ? -ENOMEM : linux_open_folder(folder, buffer_text(&path), 0);
    buffer_free(&path);
    if (own < 0)
        return own == -EACCES && levels_up ? 0 : own;
    int r = linux_sync(own);
    close(own);
    /* Network file systems that have nothing to sync in a folder return these codes. */
    return r == -EINVAL || r == -ENOTSUP || r == -ENOSYS || r == -EROFS ? 0 : r;
}

static bool linux_try_lock(int file, bool exclusive) {
    return flock(file, (exclusive ? LOCK_EX : LOCK_SH) | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

static int linux_touch(int folder, const char *name) {
    return (int)CALL(utimensat(folder, name, NULL, AT_SYMLINK_NOFOLLOW));
}

/* NFS trusts its cached names until it sees that the folder has changed. FUSE trusts them for a set
 * time, except in a call that would create the name. Linking a folder is such a call, and always
 * fails. */
static void linux_refresh(int folder, const char *name) {
    struct statx status;
    statx(folder, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_MTIME, &status);
    (void)!linkat(folder, ".", folder, name, 0);
}

static void linux_pause(unsigned ms) {
    usleep(1000 * ms);
}

const struct file_system linux_file_system = {
    .open = linux_open,
    .status = linux_status,
    .reserve = linux_reserve,
    .read = linux_read,
    .write = linux_write,
    .truncate = linux_truncate,
    .sync = linux_sync,
    .close = linux_close,
    .try_lock = linux_try_lock,
    .rename = linux_rename,
    .link = linux_link,
    .remove = linux_remove,
    .touch = linux_touch,
    .refresh = linux_refresh,
    .open_folder = linux_open_folder,
    .make_folder = linux_make_folder,
    .remove_folder = linux_remove_folder,
    .list = linux_list,
    .sync_folder = linux_sync_folder,
    .pause = linux_pause,
};
