/* Getting a root's staging buffers ready before the saves that need them. Giving memory its pages,
 * and pinning it for a GPU, takes many times as long as a copy into it. */
#pragma once

#include "daemon/job/round.h"

/* In a dry run: has the CUDA worker try each rank's shards. Whichever process is to copy them must
 * also be the one that pins the buffers. */
void preallocation_try_transports(struct round *round);

/* Once a save's copies or trials are over: gives each rank `count` staging buffers, as far as
 * memory is free, and has the rank's copier prepare them in the background. */
void preallocation_start(struct round *round, unsigned count);
