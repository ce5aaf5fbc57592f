/* Committing and retiring dcpd's own checkpoints. Every function here blocks. */
#pragma once

#include "common/format/manifest.h"
#include "common/repo/commit.h"

extern const struct folder_format checkpoint_format;

struct checkpoint_contents {
    const struct planned_file *files; /* already in place under the commit's tag */
    size_t file_count;
    struct manifest_parts manifest; /* complete except for the names of the files */
    const char *pin;                /* NULL or empty for none */
    unsigned new_folders;           /* as for commit_publish() */
};

/* Publishes the checkpoint, marks it as finished for other programs, and removes the one that it
 * replaces. After a failure, call commit_cancel(). */
int checkpoint_commit(struct commit *commit, const struct checkpoint_contents *contents,
                      struct error *err);

/* Like checkpoint_commit(), for files that were written from a snapshot. The snapshot's manifest
 * describes them. */
int checkpoint_commit_snapshot(struct commit *commit, struct span manifest, struct error *err);

/* Removes the checkpoint with this id, manifest first, and cancels the saves that cleanup.cancels
 * chooses. The checkpoint stays while another save is in progress or, with `spare_readers`, while a
 * reader keeps it. */
int checkpoint_retire(struct cleanup cleanup, struct checkpoint_id id, bool spare_readers,
                      struct error *err);
