/* A stream of copies between one GPU and a staging buffer, ordered after the trainer's work. One
 * thread drives it, and sleeps while it waits. */
#pragma once

#include "common/copy/mapping.h"
#include "common/copy/mover.h"
#include "common/copy/region.h"
#include "common/cuda/driver.h"

enum {
    MAX_LANES = 256,
    /* Enough chunks to keep the bus busy while the thread wakes. The trainer's own small copies,
     * such as that of loss.item(), queue behind them. */
    LANE_QUEUED_CHUNKS = 4,
};

/* What lanes copy. A region's lane is a gpu_route(). */
struct gpu_copy {
    const struct regions *regions;
    struct mapping *mapping;
    bool to_staging;
};

struct gpu_lane {
    CUcontext context;
    CUdevice device;
    CUstream stream; /* NULL until it is open */

    CUevent events[LANE_QUEUED_CHUNKS]; /* each behind a chunk, in turn */
    bool awaited[LANE_QUEUED_CHUNKS];
    unsigned turn;
    uint32_t number;
    struct gpu_copy copy;
};

/* What a region has as its lane. Neighbouring runs become one copy only within an allocation, since
 * no copy may span two. */
static inline uint32_t gpu_route(uint32_t lane, uint32_t allocation) {
    return allocation * MAX_LANES + lane;
}

/* The lane's context is current in these three. `after` has been recorded. */
int gpu_lane_open(struct gpu_lane *lane, CUevent after, struct error *err);

/* Waits for all that is queued on it. */
int gpu_lane_wait(struct gpu_lane *lane, struct error *err);

/* Waits too, since what is queued may still touch the trainer's memory. False if the driver has
 * failed. */
bool gpu_lane_close(struct gpu_lane *lane);

/* Queues the copy of some rows, whose first is at `host`. The stream's context is current. */
int gpu_queue_rows(const struct rows *rows, uint8_t *host, bool to_host, CUstream stream,
                   struct error *err);

/* The track that copies the regions of the open lane with this number. A lane serves one track at
 * a time. */
struct mover_track gpu_lane_track(struct gpu_lane *lane, uint32_t number, struct gpu_copy copy);
