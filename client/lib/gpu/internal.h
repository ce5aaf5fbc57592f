/* Shared by the files that choose a shard's transport and that describe it to the worker. */
#pragma once

#include <pthread.h>

#include "client/lib/gpu/shards.h"
#include "common/cuda/vmm.h"

/* One stream of the trainer's on one GPU. Numbered like the lanes. */
struct source {
    CUstream stream;
    CUevent event;
    bool shareable;
    bool uses[TRANSPORTS];
    uint32_t number; /* in the message, or NO_INDEX */
    CUuuid uuid;
    CUipcEventHandle handle;
    Pb__GpuShards__Device message;

    /* Memory with a pattern, for the first use of a transport. */
    CUdeviceptr ipc_probe;
    struct vmm_range vmm_probe;
};

/* An allocation or a VMM reservation of the trainer's. */
struct range {
    uint32_t source;
    enum transport transport;
    CUdeviceptr base;
    size_t size;
    uint32_t allocation; /* in the message, for legacy IPC */
};

struct chunk {
    uint32_t source;
    CUdeviceptr base;
    uint64_t size;
    uint64_t probe;
};

/* What the worker opens in one piece. */
struct allocation {
    uint32_t source;
    CUdeviceptr base;
    CUipcMemHandle handle;
    Pb__GpuShards__Allocation message;
};

struct routed {
    uint32_t range; /* NO_INDEX for what is no GPU shard */
    enum transport transport;
};

struct gpu_shards {
    const dcp_state *state;
    struct gpu_choice *choice;
    const char *why_copied; /* the first reason for which a shard is not shared */
    uint64_t total_bytes, handles;
    bool sampled;          /* copies to a watch's samples have been queued */
    enum transport forced; /* TRANSPORTS if none is */
    VEC(struct source) sources;
    VEC(struct gpu_lane) lanes; /* open if this process copies on it */
    struct intern range_keys;
    VEC(struct range) ranges;
    struct routed *shards;
    uint64_t bytes[TRANSPORTS];

    struct intern chunk_keys;
    VEC(struct chunk) chunks;
    vec_u64 chunk_sizes;
    int sockets[2]; /* ours, and the worker's until it has been taken */
    pthread_t server;
    bool serving;

    VEC(struct allocation) allocations;
    vec_u64 words;
    Pb__GpuShards message;
};

/* The source's context is current in these. The first three return 1 if the memory has been added
 * to what the worker is to open, or 0 if it cannot be shared that way. */
int share_ipc(struct gpu_shards *gpu, uint32_t source, CUdeviceptr base, uint64_t probe,
              struct error *err);
int share_vmm(struct gpu_shards *gpu, uint32_t source, CUdeviceptr low, CUdeviceptr high,
              uint64_t probe, struct error *err);
int share_probe(struct gpu_shards *gpu, uint32_t source, enum transport transport,
                struct error *err);
void free_probes(struct source *source);

/* The source's context is current. Does not wait for them. */
int queue_watched_samples(const struct gpu_shards *gpu, uint32_t source, struct watch *watch,
                          struct error *err);

/* Joins neighbouring chunks into allocations. */
int chunks_finish(struct gpu_shards *gpu, struct error *err);
/* A thread that gives the worker their descriptors. */
void *chunks_serve(void *argument);

int leash_open(struct gpu_shards *gpu, struct error *err);
void leash_close(struct gpu_shards *gpu);

int message_build(struct gpu_shards *gpu, bool for_load, struct error *err);
