/* Before a job first saves to a file system, the node of rank 0 tries whether it can commit there.
 */
#pragma once

#include "daemon/member/part.h"

/* Whether the gathered part may join. If not, it is advanced once that is known. */
bool store_probe_may_join(struct part *part);
