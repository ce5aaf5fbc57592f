/* A stream of copies between one GPU and an image, ordered after the trainer's work. */
#pragma once

#include "common/copy/mapping.h"
#include "common/copy/region.h"
#include "common/cuda/driver.h"

struct gpu_lane {
    CUcontext context;
    CUdevice device;
    CUstream stream; /* NULL until it is open */
};

enum {
    MAX_LANES = 256
};

/* What a region has as its lane. Neighbouring runs become one copy only within an allocation, since
 * no copy may span two. */
static inline uint32_t gpu_route(uint32_t lane, uint32_t allocation) {
    return allocation * MAX_LANES + lane;
}

/* Pins the image until it is dropped, unless that has been tried: it can cost more than the copy.
 * Its pages go to the NUMA node of the lane's GPU. An unpinned image works too, only slower. */
int gpu_pin(struct mapping *mapping, const struct gpu_lane *lane, struct error *err);

/* The lane's context is current, and `after` has been recorded. */
int gpu_lane_open(struct gpu_lane *lane, CUevent after, struct error *err);

/* Waits for what is queued, since that may still touch the trainer's memory. The lane's context is
 * current. False if the driver has failed. */
bool gpu_lane_close(struct gpu_lane *lane);

/* Queues the copy of some rows, whose first is at `host`. The stream's context is current. */
int gpu_queue_rows(const struct rows *rows, uint8_t *host, bool to_host, CUstream stream,
                   struct error *err);

/* Copies the regions' bytes from `begin` to `end` and waits for them. A region's lane is a
 * gpu_route(), and `image` is where `begin` lies. Callable from several threads at once. */
int gpu_copy(const struct gpu_lane *lanes, const struct regions *regions, uint64_t begin,
             uint64_t end, uint8_t *image, bool to_image, struct error *err);
