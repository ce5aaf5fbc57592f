/* Removing files from a checkpoint's folder, each with a proof that no checkpoint needs it. The
 * proof holds whatever other processes do meanwhile, and however long this one is paused:
 *
 * 1. List the folder. Only what is listed now can be removed.
 * 2. Cancel the saves that are to be given up, by removing their unfinished manifests.
 * 3. List the folder again. A save's unfinished manifest is older than any of its files, so a save
 *    without one can no longer commit.
 * 4. Read the manifest, and sync the folder so that no earlier manifest can come back.
 * 5. Remove the files that neither the manifest names nor a save can still commit.
 *
 * A name that a later save might use again is removed under a guard, which every save cancels as it
 * begins. Every function here blocks. */
#pragma once

#include "common/base/intern.h"
#include "common/format/file_names.h"
#include "common/repo/lease.h"

enum file_role {
    FILE_FOREIGN,   /* never removed */
    FILE_UNIQUE,    /* no other save uses this name */
    FILE_REUSED,    /* another save may use this name too */
    FILE_COMPANION, /* like FILE_REUSED, but it stays as long as the folder has a manifest */
};

/* How one kind of folder, a checkpoint or an export, names its files. */
struct folder_format {
    const char *manifest;
    /* Sets *tag, to zero where the name has none. Does not block. */
    enum file_role (*role_of)(const char *name, struct checkpoint_id *tag);
    /* May be NULL. Tells dcpd's files from other programs' files of the same names. */
    bool (*is_written_by_dcpd)(struct store *store, const char *name);
    /* Adds the names that the manifest lists, or fails with -ENOENT if there is none. */
    int (*read_names)(struct store *store, struct intern *names, struct error *err);
};

struct cleanup {
    struct store *store;
    const struct folder_format *format;
    const struct root_lease *lease; /* NULL, or the lease that gives the right to clean up */

    /* May be NULL. Says whether to cancel the save that has this unfinished manifest. */
    bool (*cancels)(const void *context, const char *name, struct checkpoint_id tag,
                    enum unfinished_kind kind);
    /* May be NULL. Says whether a file is considered for removal at all. */
    bool (*considers)(const void *context, const char *name, struct checkpoint_id tag);
    const void *context;

    /* May be NULL. Removes the manifest under this guard. It runs between steps 3 and 4, unless a
     * save is in progress. */
    int (*retire)(const struct cleanup *cleanup, const char *guard, struct error *err);
};

int cleanup_run(const struct cleanup *cleanup, struct error *err);

static inline bool is_unfinished_manifest(enum unfinished_kind kind) {
    return kind == UNFINISHED_MANIFEST || kind == UNFINISHED_LEASED_MANIFEST;
}

/* Calls store_remove(), and fills `err` on failure. */
int remove_file(struct store *store, const char *name, const char *guard, struct error *err);

/* Calls store_list(), and fills `err` on failure. */
int list_folder(struct store *store, struct blobs *names, struct error *err);
