/* A trainer's GPU memory, opened in this process for the length of one copy. */
#pragma once

#include "common/cuda/queue.h"
#include "common/cuda/vmm.h"
#include "proto/client.pb-c.h"

struct imported_allocation {
    uint32_t queue;
    CUdeviceptr base;
    size_t size;
    struct vmm_range chunks; /* zeroed for a legacy handle */
};

struct imported_shard {
    uint64_t number;
    struct shard_memory memory;
};

struct imports {
    VEC(struct gpu_queue) queues; /* one for each device, waiting for the trainer's event */
    VEC(CUevent) events;
    VEC(struct imported_allocation) allocations;
    VEC(struct imported_shard) shards;
    bool leaked;         /* a handle did not close */
    bool keeps_contexts; /* if not, they are released at the end, unless another copy holds them */
};

/* Both fill a zeroed `imports`, which needs imports_close() even on failure. Every shard is checked
 * against the size of its allocation. `socket` is the GPU fd channel, which gives the descriptors
 * of chunks. The message is borrowed until imports_close(). */
int imports_open_devices(struct imports *imports, const Pb__GpuShards *message, struct error *err);
int imports_open_memory(struct imports *imports, const Pb__GpuShards *message, int socket,
                        struct error *err);

/* Reads each probe and checks its pattern. This waits for the trainer's queued work. */
int imports_check_probes(struct imports *imports, const Pb__GpuShards *message, struct error *err);

/* Fills zeroed regions with the transfer's pieces of the open shards. */
int imports_find_regions(const struct imports *imports, const Pb__Transfer *transfer,
                         struct regions *regions, struct error *err);

/* Undoes imports_open_memory(). No copy may be in flight. Returns false if a context is no longer
 * usable. */
bool imports_close_memory(struct imports *imports);

/* Closes everything, after which the trainer may free its memory and events. Returns false if a
 * context is no longer usable. */
bool imports_close(struct imports *imports);
