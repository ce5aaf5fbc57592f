/* A trainer's GPU memory, opened in this process for the length of one copy. */
#pragma once

#include "common/cuda/lane.h"
#include "common/cuda/vmm.h"
#include "proto/client.pb-c.h"

struct imported_allocation {
    uint32_t lane;
    CUdeviceptr base;
    size_t size;
    struct vmm_range chunks; /* zeroed for a legacy handle */
};

struct imports {
    VEC(struct gpu_lane) lanes; /* one for each device, waiting for the trainer's event */
    VEC(CUevent) events;
    VEC(struct imported_allocation) allocations;
    struct regions regions;
};

/* Fills a zeroed `imports`, which needs imports_close() even on failure. Every shard is checked
 * against the size of its allocation, and every probe for its pattern. `socket` gives the
 * descriptors of chunks. */
int imports_open(struct imports *imports, const Pb__Transfer *transfer, int socket,
                 struct error *err);

/* Afterwards the trainer may free its memory and events. False if a context is no longer usable. */
bool imports_close(struct imports *imports);
