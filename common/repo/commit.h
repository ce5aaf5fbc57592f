/* Saves, flushes and exports all publish a folder in this one way:
 *
 * 1. One node begins the commit, which creates the unfinished manifest.
 * 2. Each node checks that it sees the unfinished manifest, then writes its own files and puts them
 *    in place.
 * 3. The first node publishes the manifest, at a cost that does not grow with the number of files.
 *
 * Removing the unfinished manifest cancels the save for good, which lets other processes remove its
 * files (see cleanup.h). Every function here except commit_free() blocks. */
#pragma once

#include "common/repo/cleanup.h"

struct commit {
    struct store *store;
    const struct folder_format *format;
    struct checkpoint_id tag;
    struct root_lease lease; /* its generation is 0 outside a root */
    struct upload *manifest;
    struct blobs found;     /* the folder's names when the commit began */
    bool replaces;          /* the folder had a manifest just before this one was published */
    bool manifest_uploaded; /* by commit_upload_companion() */
};

/* Fails if the store cannot publish atomically. The save itself will report any other fault. */
int commit_check_store(struct store *store, struct error *err);

/* `lease` may be NULL. After a failure here or later, call commit_cancel(). */
int commit_begin(struct store *store, const struct folder_format *format, struct checkpoint_id tag,
                 const struct root_lease *lease, struct commit **out, struct error *err);

/* For the other nodes: fails unless this store is the folder in which the commit has begun. */
int commit_check_begun(struct store *store, struct checkpoint_id tag, bool leased,
                       struct error *err);

/* At every point the folder holds the old manifest or the new one, and on success the new one is
 * durable. `new_folders` says how many folders around this one may have been made for it. */
int commit_publish(struct commit *commit, struct span manifest, unsigned new_folders,
                   struct error *err);

/* Like store_upload(), for a small file that is to be put in place after the manifest. If the store
 * has tasks, this uploads the manifest at the same time, and commit_publish() must be given the
 * same bytes. */
int commit_upload_companion(struct commit *commit, struct span manifest,
                            const struct upload_options *options, struct span bytes,
                            struct upload **out);

/* Follows commit_publish(). Removes what the folder held before, and cancels other daemons' earlier
 * saves to it. Failures are ignored, since the folder's next commit tries again. */
void commit_remove_replaced(const struct commit *commit);

/* Cancels the save with this tag, from any node, and removes its files unless it turns out to have
 * been published. `names` lists the files to remove, or is NULL for all that have the tag. */
void commit_cancel(struct store *store, const struct folder_format *format,
                   struct checkpoint_id tag, const struct intern *names);

/* Changes nothing on storage. Accepts NULL. */
void commit_free(struct commit *commit);
