/* A GPU queue is a CUDA stream for copies between one GPU and a staging buffer, which run after the
 * trainer's work. One thread drives it, and sleeps while it waits. */
#pragma once

#include "common/copy/copier.h"
#include "common/copy/mapping.h"
#include "common/copy/region.h"
#include "common/cuda/driver.h"

enum {
    MAX_GPU_QUEUES = 256,
    /* Enough chunks to keep the bus busy while the thread wakes. The trainer's own small copies,
     * such as that of loss.item(), queue behind them. */
    QUEUED_CHUNKS = 4,
};

/* What the queues copy. Each region's route is a gpu_route(). */
struct gpu_copy {
    const struct regions *regions;
    struct mapping *mapping;
    bool to_staging;
};

struct gpu_queue {
    CUcontext context;
    CUdevice device;
    CUstream stream; /* NULL until the queue is open */

    CUevent events[QUEUED_CHUNKS]; /* each is recorded after a chunk, in turn */
    bool awaited[QUEUED_CHUNKS];
    unsigned turn;
    uint32_t number;
    struct gpu_copy copy;
};

/* Combines a queue's number and an allocation's into a region's route. Neighbouring runs are merged
 * into one copy only within an allocation, since no copy may span two. */
static inline uint32_t gpu_route(uint32_t queue, uint32_t allocation) {
    return allocation * MAX_GPU_QUEUES + queue;
}

/* Makes the queue wait for `after`, which has been recorded. The queue's context must be current
 * for gpu_queue_open(), gpu_queue_wait() and gpu_queue_close(). */
int gpu_queue_open(struct gpu_queue *queue, CUevent after, struct error *err);

/* Waits for all copies in the queue. */
int gpu_queue_wait(struct gpu_queue *queue, struct error *err);

/* Waits first, since queued copies may still touch the trainer's memory. Returns false if the
 * driver has failed. */
bool gpu_queue_close(struct gpu_queue *queue);

/* Queues the copy of rows whose first is at `host`. The stream's context is current. */
int gpu_copy_rows_async(const struct rows *rows, uint8_t *host, bool to_host, CUstream stream,
                        struct error *err);

/* Returns a backend that copies the regions which are routed to the open queue with this number. A
 * queue serves one backend at a time. */
struct copy_backend gpu_queue_backend(struct gpu_queue *queue, uint32_t number,
                                      struct gpu_copy copy);
