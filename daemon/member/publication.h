/* A node's steps in the commit of a save (common/repo/commit.h). Rank 0's node begins the commit.
 * The coordinator then tells the other nodes, and each checks that it sees the same folder. Only
 * then does a node write its files. Staging waits for none of this. */
#pragma once

#include "common/repo/commit.h"
#include "daemon/work.h"

struct part;

/* A zeroed one has not begun. */
struct publication {
    enum {
        PUBLICATION_WAITING,
        PUBLICATION_BEGINNING,
        PUBLICATION_BEGUN,
        PUBLICATION_CANCELLING,
        PUBLICATION_CANCELLED,
    } phase;
    bool begun_elsewhere;  /* on rank 0's node */
    struct commit *commit; /* on that node, until the coordinator takes it */

    struct work work;
    struct root_lease lease; /* with a reference to its root */
    struct error error;
};

/* For a planned save to storage: begins when that is due, and then starts the writing. */
void publication_advance(struct part *part);

/* Whether the part waits for another node to begin. */
bool publication_awaits_other_node(const struct part *part);

/* The round has been aborted, and nothing is being written. Removes this node's files, and returns
 * true once that is done. */
bool publication_cancel(struct part *part);

void publication_free(struct publication *publication);
