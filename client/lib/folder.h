/* Opening a checkpoint's folder in the trainer, so that the path means what the trainer means. */
#pragma once

#include "proto/frame.h"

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
