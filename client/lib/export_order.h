/* An export's options as a message, with its folders open. */
#pragma once

#include "client/include/dcp.h"
#include "client/lib/folder.h"

/* It points into itself. */
struct export_order {
    Pb__Export message;
    struct open_folder out, copy_from;
    struct blobs renames, mapped;
    Pb__Blobs renames_message, mapped_message;
    vec_u32 indexes;
};

/* With `remote`, the folders are only named. Needs export_order_free() even on failure. */
int export_order_make(struct export_order *order, const struct dcp_export *options, bool remote,
                      struct error *err);
void export_order_free(struct export_order *order);
