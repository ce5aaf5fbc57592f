/* What a round has only if it is a save. */
#pragma once

#include "daemon/job/commit.h"

struct save {
    struct node_plan *plan;
    struct commit_progress commit;
    unsigned created_levels; /* how many folders the ranks had to create */
    struct export *export;   /* to follow the commit, until the coordinator takes it */

    /* From the coordinator, once the save has succeeded. */
    uint64_t total_bytes;
    struct buffer differing;
    bool skipped;
};

/* Notes what has come with a rank's call. Takes the export, which may be NULL. */
void save_add_call(struct save *save, uint32_t created_levels, struct export *export);
