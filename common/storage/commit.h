/* Turning synced, unfinished shard files into a checkpoint. */
#pragma once

#include "common/format/manifest.h"
#include "common/storage/storage.h"

struct commit {
    struct folder folder;
    mode_t file_mode;
    unsigned created_levels; /* folders that were made for this save */
    uint64_t lock_wait_ms;

    const struct planned_file *files;
    size_t file_count;
    struct manifest_parts manifest;  /* complete but for the names of its files */
    struct checkpoint_id written_as; /* the id in their unfinished names */
};

/* Fails if the storage has no rename. Any other fault is left to be met later. Blocks. */
int commit_check_rename(const struct folder *folder, struct error *err);

/* Gives the files their final names, swaps the manifest in, and removes what that has made stale.
 * At every point the folder holds the old checkpoint or the new one. On failure, shard files that
 * still have unfinished names are left to their writers. Blocks. */
int commit_checkpoint(const struct commit *commit, struct error *err);

/* The same for files that were written from a snapshot. Its manifest fills in the rest. */
int commit_snapshot(struct commit commit, struct span manifest, struct error *err);

/* Removes the unfinished files with this id, whoever has written them. */
void commit_abandon(const struct folder *folder, struct checkpoint_id written_as);
