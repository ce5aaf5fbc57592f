/* Getting a root's staging buffers ready ahead of the saves that need them. Giving memory its
 * pages, and pinning it for a GPU, takes many times as long as a copy into it. */
#pragma once

#include "daemon/member/part.h"

/* In a rehearsal: has the CUDA worker try each rank's shards, which decides who is to pin. */
void preparation_try_transports(struct part *part);

/* Once a save's copies or trials are over: gives each rank `count` staging buffers, as far as
 * memory is free, and has the rank's copier prepare them in the background. */
void preparation_start(struct part *part, unsigned count);
