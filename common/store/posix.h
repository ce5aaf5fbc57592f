/* The store that is a folder of a file system. An upload is a file under its temporary name, which
 * finishing renames. A guard is a folder, into which a file is renamed before it is removed. */
#pragma once

#include "common/store/file_system.h"

struct posix_options {
    mode_t file_mode;                      /* of new files; new folders get a mode to match */
    bool confined;                         /* follow no symbolic link */
    const struct file_system *file_system; /* NULL for the real one */
};

/* Takes the folder's descriptor, even when it returns NULL for lack of memory. Does not block. */
struct store *posix_store_new(int folder, const char *path, struct posix_options options);

/* The store still owns the descriptor. */
int posix_store_descriptor(const struct store *store);
struct posix_options posix_store_options(const struct store *store);

/* Both return the descriptor of a folder, even if the kernel has cached a failed look-up of it. The
 * flags are those of store_open_folder(). They add to *created each folder that they make, and each
 * folder below such a one. */
int posix_open_child(int parent, const char *name, unsigned flags, mode_t folder_mode,
                     uint32_t *created);
int posix_open_path(const char *path, unsigned flags, uint32_t *created);
