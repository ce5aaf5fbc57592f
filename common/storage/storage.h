/* The seam between dcpd and a file system. Folders and files are descriptors. Every operation may
 * block, is callable from any thread, and returns a negative errno on failure. */
#pragma once

#include <sys/types.h>

#include "common/base/vec.h"

/* Direct transfers need addresses, offsets and sizes that are multiples of this. */
#define DIRECT_ALIGNMENT (4 * KIB)

enum open_flags {
    OPEN_CREATE = 1, /* a new file for writing; otherwise an existing one for reading */
    OPEN_DIRECT = 2, /* past the page cache, where the file system allows it */
};

struct file_status {
    uint64_t size, modified_ns;
};

struct storage {
    int (*open)(int folder, const char *name, unsigned flags, mode_t mode);
    int (*status)(int file, struct file_status *status);
    /* Sets space aside, where the file system can. */
    int (*reserve)(int file, uint64_t size);
    /* These may do less than asked; a read returns 0 at the end of the file. */
    ssize_t (*read)(int file, void *data, size_t size, uint64_t offset);
    ssize_t (*write)(int file, const void *data, size_t size, uint64_t offset);
    int (*truncate)(int file, uint64_t size);
    int (*sync)(int file);
    int (*close)(int file);

    int (*rename)(int folder, const char *from, const char *to);
    int (*remove)(int folder, const char *name);
    /* Appends the names, each with its NUL. */
    int (*list)(int folder, struct blobs *names);
    /* Syncs the folder that lies `levels_up` above this one. */
    int (*sync_folder)(int folder, unsigned levels_up);
    /* Keeps other processes from committing here until the returned descriptor is closed.
     * -EAGAIN if one of them is. */
    int (*lock)(int folder);
};

/* The second follows no symbolic link. */
extern const struct storage storage_posix, storage_confined;

/* Reads at least `least` of `size` bytes; -ENODATA if the file ends before that. */
int storage_read(const struct storage *storage, int file, void *data, size_t size, size_t least,
                 uint64_t offset);
int storage_write(const struct storage *storage, int file, struct span data, uint64_t offset);

/* A checkpoint's folder. The path is for messages only. */
struct folder {
    const struct storage *storage;
    int descriptor;
    const char *path;
};
