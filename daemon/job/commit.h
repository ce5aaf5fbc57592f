/* A node's steps in the commit of a save (common/repo/commit.h). Rank 0's node begins the commit.
 * The coordinator then tells the other nodes, and each checks that it sees the same folder. Only
 * then does a node write its files. Staging waits for none of this. The coordinator publishes the
 * manifest, in coordinator_host.c. */
#pragma once

#include "common/repo/commit.h"
#include "daemon/job/round.h"

/* How far this node is in the commit. A zeroed struct has not begun. */
struct commit_progress {
    enum {
        COMMIT_WAITING,
        COMMIT_BEGINNING,
        COMMIT_BEGUN,
        COMMIT_CANCELLING,
        COMMIT_CANCELLED,
    } phase;
    bool begun_by_rank_0;  /* as the coordinator has said */
    struct commit *commit; /* on rank 0's node, until the coordinator takes it */

    struct round *round;
    struct work work;
    struct root_lease lease; /* with a reference to its root */
    struct error error;
};

/* For a planned save to storage: begins the commit once nothing is in its way, and then starts the
 * writing. */
void commit_begin_when_due(struct round *round);

/* Whether the round is a save that waits for rank 0's node to begin the commit. */
bool commit_awaits_other_node(const struct round *round);

/* The save has failed, and nothing is being written. Removes this node's files, and returns true
 * once that is done. */
bool commit_remove_files(struct round *round);

void commit_progress_free(struct commit_progress *progress);
