/* Pins a staging buffer for a GPU's copy engines. Pinning can cost more than the copy, so it is
 * done once, on several threads. It is done in pieces, because the driver holds its locks for a
 * whole pin, and some kernels refuse a pin of over 2 GB. A staging buffer that is not pinned works
 * too, but more slowly. */
#pragma once

#include "common/copy/mapping.h"
#include "common/cuda/driver.h"

/* No copy may span two pieces. Chunks do not, since their sizes are smaller powers of two. */
#define PIN_PIECE (64 * MIB)

/* Starts to pin the first `size` bytes, in the background. Their pages go to the NUMA node of the
 * GPU. The context must outlive the mapping. Callable from any thread, and again. */
void pin_in_background(struct mapping *mapping, uint64_t size, CUcontext context, CUdevice device,
                       struct pool *pool);

/* If pinning has been started for the piece at `offset`, waits until it is pinned or has failed. */
void pin_await(struct mapping *mapping, uint64_t offset);

/* Returns the first failure so far, or 0. */
int pin_failure(struct mapping *mapping, struct error *err);

/* Pins the whole mapping on this thread. */
int pin_now(struct mapping *mapping, CUcontext context, CUdevice device, struct error *err);
