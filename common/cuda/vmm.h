/* A range of device addresses with chunks of cuMemCreate() mapped end to end. The GPU's context is
 * current in all of these. */
#pragma once

#include "common/base/vec.h"
#include "common/cuda/driver.h"

/* A zeroed one can be freed. */
struct vmm_range {
    CUdeviceptr base;
    uint64_t size, mapped;
    vec_u64 chunks; /* their sizes */
};

int vmm_reserve(struct vmm_range *range, uint64_t size, struct error *err);

/* Takes the handle, even on failure: the mapping alone then keeps the memory alive. */
int vmm_map_next(struct vmm_range *range, CUmemGenericAllocationHandle handle, uint64_t size,
                 struct error *err);

/* Once all of it is mapped. */
int vmm_grant(const struct vmm_range *range, CUdevice device, struct error *err);

/* No copy is queued on it. False if the driver has failed. */
bool vmm_free(struct vmm_range *range);

/* Fills a zeroed range with one chunk that can be shared. It needs vmm_free() even on failure. */
int vmm_allocate(struct vmm_range *range, CUdevice device, struct error *err);
