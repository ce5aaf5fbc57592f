/* Copying rows between host memory and an image. */
#pragma once

#include "common/copy/kernel.h"
#include "common/copy/region.h"

/* `image` is where the first row lies in the image. Needs copy_fence() afterwards. */
void host_copy_rows(const struct copy_kernel *kernel, const struct rows *rows, uint8_t *image,
                    bool to_image);
