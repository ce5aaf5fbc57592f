/* A job remembers the frozen files that this node wrote last, so that its next save can share them
 * instead of writing them again. */
#pragma once

#include "daemon/job/round.h"

/* Whether the planned save may share a file. If so, it must get its staging buffers before it opens
 * any file. */
bool frozen_files_apply(const struct round *round);

/* Tells a save's streams which earlier files they may share, before their pipelines start. Returns
 * false if memory runs out. */
bool frozen_files_offer(struct round *round);

/* Remembers the save's frozen files, once its pipelines are done. */
void frozen_files_remember(struct round *round);

/* Forgets all files. This is due at a load, which may find them damaged, and at the job's end. */
void frozen_files_forget(struct job *job);
