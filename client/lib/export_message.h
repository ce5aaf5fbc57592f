/* Turns the options of an export into a message, and opens the export's folders. */
#pragma once

#include "client/include/dcp.h"
#include "client/lib/folder.h"

/* The struct points into itself, so it must not be moved. */
struct export_message {
    Pb__Export message;
    struct open_folder out, copy_from;
    struct blobs renames, mapped;
    Pb__Blobs renames_message, mapped_message;
    vec_u32 indexes;
};

/* With `remote`, the folders are named but not opened. Needs export_message_free() even on
 * failure. */
int export_message_init(struct export_message *export, const struct dcp_export *options,
                        bool remote, struct error *err);
void export_message_free(struct export_message *export);
