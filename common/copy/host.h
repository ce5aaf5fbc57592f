/* Copying rows between host memory and a staging buffer. */
#pragma once

#include "common/copy/kernel.h"
#include "common/copy/region.h"

/* `staging` is where the first row lies in the staging buffer. Needs copy_fence() afterwards. */
void host_copy_rows(const struct copy_kernel *kernel, const struct rows *rows, uint8_t *staging,
                    bool to_staging);
