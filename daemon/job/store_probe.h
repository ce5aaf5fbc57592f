/* Before a job first saves to a file system, rank 0's node tests whether it can commit there. */
#pragma once

#include "daemon/job/round.h"

/* Starts the probe if the round needs one. Returns whether the round may go on; if not, it has
 * failed or will be woken. */
bool store_probe_run(struct round *round);
