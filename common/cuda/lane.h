/* A stream of copies between one GPU and an image, ordered after the trainer's work. */
#pragma once

#include "common/copy/region.h"
#include "common/cuda/driver.h"

struct gpu_lane {
    CUcontext context;
    CUstream stream; /* NULL until it is open */
};

/* The lane's context is current, and `after` has been recorded. */
int gpu_lane_open(struct gpu_lane *lane, CUevent after, struct error *err);

/* Waits for what is queued, since that may still touch the trainer's memory. The lane's context is
 * current. False if the driver has failed. */
bool gpu_lane_close(struct gpu_lane *lane);

/* Copies the regions' bytes from `begin` to `end` and waits for them. A region's lane indexes
 * `lanes`, and `image` is where `begin` lies. Callable from several threads at once. */
int gpu_copy(const struct gpu_lane *lanes, const struct regions *regions, uint64_t begin,
             uint64_t end, uint8_t *image, bool to_image, struct error *err);
