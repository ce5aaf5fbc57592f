/* A range of device addresses with chunks of cuMemCreate() mapped end to end. The GPU's context
 * must be current for all of these functions. */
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

/* Lets the device read and write the range, once all of it is mapped. */
int vmm_allow_access(const struct vmm_range *range, CUdevice device, struct error *err);

/* No copy may be queued on the range. Returns false if the driver has failed. */
bool vmm_free(struct vmm_range *range);

/* Fills a zeroed range with one chunk that can be shared. It needs vmm_free() even on failure. */
int vmm_allocate(struct vmm_range *range, CUdevice device, struct error *err);
