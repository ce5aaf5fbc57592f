/* Opens a checkpoint's folder in the trainer's process, so that relative paths and container mounts
 * mean what the trainer means. */
#pragma once

#include "common/net/frame.h"
#include "common/store/store.h"

struct open_folder {
    int descriptor;
    struct buffer path;
    Pb__Folder message;
};

/* Needs folder_close() even on failure. For a save, creates the folder and its parents. For a load,
 * the path may be that of a file. */
int folder_open(struct open_folder *folder, const char *path, bool for_save, struct error *err);
/* Like folder_open(), for a daemon that opens the folder itself. The descriptor is -1. */
int folder_name(struct open_folder *folder, const char *path, bool for_save, struct error *err);
void folder_close(struct open_folder *folder);

/* Opens a store for a process that reads without a daemon. If the path names a file, *file gets the
 * file's name, which the caller frees. If `file` is NULL, the path must be a folder. */
int folder_open_store(const char *path, struct store **store, char **file, struct error *err);

/* Opens a store for a process that writes without a daemon. Creates the folder and its parents. */
int folder_create_store(const char *path, struct store **store, struct error *err);
