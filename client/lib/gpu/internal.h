/* The state of one call's GPU shards, which only the modules of this folder see. */
#pragma once

#include <pthread.h>

#include "client/lib/gpu/choice.h"
#include "client/lib/state/state.h"
#include "common/cuda/vmm.h"

/* One of the trainer's streams on one GPU. Source n has gpu_shards.queues[n]. */
struct source {
    CUstream stream;
    CUevent event;
    bool shareable;
    bool uses[TRANSPORTS];
    uint32_t number; /* its index in the message's devices, or NO_INDEX */
    CUuuid uuid;
    CUipcEventHandle handle;
    Pb__GpuShards__Device message;

    /* Probes, which test a transport at its first use. */
    CUdeviceptr ipc_probe;
    struct vmm_range vmm_probe;
};

/* An allocation or a VMM reservation of the trainer's. */
struct range {
    uint32_t source;
    enum transport transport;
    CUdeviceptr base;
    size_t size;
    uint32_t allocation; /* its index in the message's allocations, for legacy IPC */
};

struct chunk {
    uint32_t source;
    CUdeviceptr base;
    uint64_t size;
    uint64_t probe;
};

/* Memory that the worker opens in one piece. */
struct allocation {
    uint32_t source;
    CUdeviceptr base;
    CUipcMemHandle handle;
    Pb__GpuShards__Allocation message;
};

struct routed {
    uint32_t range; /* NO_INDEX unless the shard is on a GPU */
    enum transport transport;
};

struct gpu_shards {
    const dcp_state *state;
    struct gpu_choice *choice;
    const char *why_copied; /* the first reason for which a shard is not shared with the worker */
    uint64_t total_bytes, handles;
    bool sampled;          /* copies of the change check's samples have been queued */
    enum transport forced; /* by DCPD_GPU_TRANSPORT, or TRANSPORTS for auto */
    VEC(struct source) sources;
    VEC(struct gpu_queue) queues; /* a queue is open if this process copies on it */
    struct intern range_keys;
    VEC(struct range) ranges;
    struct routed *shards;
    uint64_t bytes[TRANSPORTS];

    struct intern chunk_keys;
    VEC(struct chunk) chunks;
    vec_u64 chunk_sizes;
    int sockets[2]; /* the fd channel: this process's end, and the worker's until it is sent */
    pthread_t server;
    bool serving;

    VEC(struct allocation) allocations;
    vec_u64 words;
    Pb__GpuShards message;
};
