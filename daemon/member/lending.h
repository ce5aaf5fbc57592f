/* A load from a snapshot lends this node's staging buffers to its ranks and the CUDA worker, which
 * copy straight out of them before they turn to the stream. A zeroed lending has none. */
#pragma once

#include "daemon/member/part.h"

struct lending {
    VEC(struct piece *) pieces; /* borrowed, as long as the load's folder is open */
    struct file_location *locations;
};

/* These two block, and are for the thread that plans. The first finds the files that are in staging
 * buffers here, and the second checks the blocks that the plan takes from those. */
int lending_locate(struct lending *lending, struct store *store,
                   const struct checkpoint_index *checkpoint_index, struct error *err);
int lending_check(const struct lending *lending, struct store *store,
                  const struct checkpoint_index *checkpoint_index, const struct load_plan *plan,
                  unsigned cpus, struct error *err);

/* Starts the call's next copy, if one is due. */
void lending_advance(const struct lending *lending, struct call *call,
                     const struct rank_load *rank);

void lending_free(struct lending *lending);
