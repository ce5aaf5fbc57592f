/* The seam between dcpd and a file system. Folders and files are descriptors. Every operation may
 * block, is callable from any thread, and returns a negative errno on failure. */
#pragma once

#include <sys/types.h>

#include "common/base/error.h"
#include "common/base/vec.h"

/* Direct transfers need addresses, offsets and sizes that are multiples of this. */
#define DIRECT_ALIGNMENT (4 * KIB)

enum open_flags {
    OPEN_CREATE = 1,  /* a new file for writing; otherwise an existing one for reading */
    OPEN_DIRECT = 2,  /* past the page cache, where the file system allows it */
    OPEN_CACHED = 4,  /* but not if the file is in the page cache already */
    OPEN_NO_LINK = 8, /* a folder that is no symbolic link */
};

enum lock_flags {
    LOCK_ALONE = 1, /* and open for writing; otherwise shared with other readers */
    LOCK_CREATE = 2,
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
    /* Gives a file a second name, which must not exist. */
    int (*link)(int folder, const char *from, const char *to);
    int (*remove)(int folder, const char *name);
    int (*remove_folder)(int folder, const char *name);
    /* Appends the names, each with its NUL. */
    int (*list)(int folder, struct blobs *names);
    /* Syncs the folder that lies `levels_up` above this one. */
    int (*sync_folder)(int folder, unsigned levels_up);
    /* Keeps other processes from committing here until the returned descriptor is closed.
     * -EAGAIN if one of them is. */
    int (*lock)(int folder);

    /* With OPEN_CREATE, it is made unless it is there. */
    int (*open_folder)(int folder, const char *name, unsigned flags, mode_t mode);
    /* Opens a file and locks it, for every node, until it is closed. -EAGAIN if that must wait. */
    int (*lock_file)(int folder, const char *name, unsigned flags, mode_t mode);
    /* A second descriptor for a folder. This one must not block. */
    int (*duplicate)(int folder);
    bool (*is_same)(int folder, int other);
    /* Sets a file's time to now. */
    int (*touch)(int folder, const char *name);
};

/* The second follows no symbolic link. */
extern const struct storage storage_posix, storage_confined;

/* How often those two have gone through the page cache because OPEN_DIRECT was refused. */
uint64_t storage_direct_refusals(void);

/* Reads at least `least` of `size` bytes; -ENODATA if the file ends before that. */
int storage_read(const struct storage *storage, int file, void *data, size_t size, size_t least,
                 uint64_t offset);
int storage_write(const struct storage *storage, int file, struct span data, uint64_t offset);

/* A checkpoint's folder. The path is for messages only. */
struct folder {
    const struct storage *storage;
    int descriptor;
    const char *path;
    const char *file; /* NULL, or the one file in it that is to be loaded */
};

/* Appends up to `most` bytes from the start of a file. `status` may be NULL. */
int folder_read(const struct folder *folder, const char *name, uint64_t most, struct buffer *out,
                struct file_status *status);

/* Creates a file, writes it and syncs it. */
int folder_write(const struct folder *folder, const char *name, mode_t mode, struct span bytes);

/* As storage.lock, but waits. */
int folder_lock(const struct folder *folder, uint64_t wait_ms, struct error *err);

/* Whether a name that a checkpoint gives stays within its folder. */
bool is_plain_name(struct span name);
