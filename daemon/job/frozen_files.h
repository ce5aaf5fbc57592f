/* What a job remembers of the frozen files that this node wrote last, for its next save to share.
 */
#pragma once

#include "daemon/job/round.h"

/* Whether the planned save may share a file. It must then have its staging buffers before it opens
 * any. */
bool frozen_files_apply(const struct round *round);

/* Before a save's pipelines start. False if memory runs out. */
bool frozen_files_offer(struct round *round);

/* Once they are done. */
void frozen_files_remember(struct round *round);

/* At a load, which may find them damaged, and at the job's end. */
void frozen_files_forget(struct job *job);
