/* A probe is GPU memory with a known pattern, which the CUDA worker must read back before a
 * transport counts as working. */
#pragma once

#include "client/lib/gpu/internal.h"

/* Allocates a probe and adds it to what the worker is to open. Returns 1, or 0 if the probe cannot
 * be allocated or shared. The source's context is current. */
int share_probe(struct gpu_shards *gpu, uint32_t source, enum transport transport,
                struct error *err);

/* The source's context is current. */
void free_probes(struct source *source);
