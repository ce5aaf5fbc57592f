/* Opening a checkpoint's folder in the trainer, so that the path means what the trainer means. */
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
/* The same for a daemon that opens the folder itself: there is no descriptor. */
int folder_name(struct open_folder *folder, const char *path, bool for_save, struct error *err);
void folder_close(struct open_folder *folder);

/* For a process that reads without a daemon. If the path is that of a file, *file is its name,
 * which the caller frees; with `file` NULL the path must be a root. */
int folder_open_store(const char *path, struct store **store, char **file, struct error *err);

/* For one that writes. Creates the folder and its parents. */
int folder_create_store(const char *path, struct store **store, struct error *err);
