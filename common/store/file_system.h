/* The system calls under the POSIX store. They are a table so that tests can cut the power, fail a
 * call or keep stale caches beneath the real store. Folders and files are descriptors, and a
 * failure is a negative errno. */
#pragma once

#include <sys/types.h>

#include "common/store/store.h"

enum open_flags {
    OPEN_CREATE = 1,    /* a new file for writing; otherwise an existing one for reading */
    OPEN_DIRECT = 2,    /* bypass the page cache, where the file system allows it */
    OPEN_CACHED = 4,    /* ignore OPEN_DIRECT if the file is in the page cache already */
    OPEN_NO_LINK = 8,   /* do not follow a symbolic link */
    OPEN_WRITABLE = 16, /* an existing file for writing; NFS needs this for an exclusive lock */
};

struct file_system {
    int (*open)(int folder, const char *name, unsigned flags, mode_t mode);
    /* On a network file system, this asks the server and not the cache. */
    int (*status)(int file, struct object_status *status);
    /* Preallocates space, where the file system can. */
    int (*reserve)(int file, uint64_t size);
    /* These may do less than asked; a read returns 0 at the end of the file. */
    ssize_t (*read)(int file, void *data, size_t size, uint64_t offset);
    ssize_t (*write)(int file, const void *data, size_t size, uint64_t offset);
    int (*truncate)(int file, uint64_t size);
    int (*sync)(int file);
    int (*close)(int file);
    /* Returns false if another process's lock is in the way. A file system without locks gives
     * true. */
    bool (*try_lock)(int file, bool exclusive);

    int (*rename)(int folder, const char *from, const char *to);
    /* Gives a file a second name, which must not exist. */
    int (*link)(int from_folder, const char *from, int folder, const char *to);
    int (*remove)(int folder, const char *name);
    int (*touch)(int folder, const char *name);
    /* Makes the kernel ask the server about the name at its next look-up, where it can. */
    void (*refresh)(int folder, const char *name);

    int (*open_folder)(int folder, const char *name, unsigned flags);
    int (*make_folder)(int folder, const char *name, mode_t mode);
    int (*remove_folder)(int folder, const char *name);
    /* Appends the folder's names, each with its NUL. Leaves out ".", ".." and dangling links. */
    int (*list)(int folder, struct blobs *names);
    /* Syncs the folder that lies `levels_up` above this one. */
    int (*sync_folder)(int folder, unsigned levels_up);

    void (*pause)(unsigned ms);
};

extern const struct file_system linux_file_system;

/* Returns how often I/O has gone through the page cache because O_DIRECT was refused. */
uint64_t file_system_direct_refusals(void);
