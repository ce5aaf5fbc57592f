/* What a client has learnt about the GPU transports, and how DCPD_GPU_TRANSPORT=auto chooses among
 * them. */
#pragma once

#include "common/cuda/queue.h"
#include "common/cuda/transport.h"

enum transport_status {
    TRANSPORT_UNTESTED,
    TRANSPORT_WORKS,
    TRANSPORT_FAILS
};

/* A zeroed struct has learnt nothing yet. */
struct gpu_choice {
    bool remote; /* the daemon is on another node */

    /* Both arrays are indexed by the GPU's ordinal. */
    enum transport_status transport_status[MAX_GPU_QUEUES][TRANSPORT_COPY];
    bool was_full[MAX_GPU_QUEUES];

    uint64_t slower_at_bytes;   /* size of the last call that the worker declined as slower, or 0 */
    uint64_t bytes_per_handle;  /* in the last call that passed the worker's trial, or 0 */
    struct error slower, fault; /* the worker's last reasons for declining and for failing */
    bool warned;

    /* The GPU for which this process pins staging buffers ahead of their use. */
    CUcontext context;
    CUdevice device;
};

/* Returns why the worker should not get a context on this GPU for a call of this many bytes, or
 * NULL if it may. The GPU's context is current. */
const char *choice_rules_out_worker(struct gpu_choice *choice, CUdevice device, uint64_t bytes);

bool choice_needs_trial(const struct gpu_choice *choice, uint64_t bytes, uint64_t handles);
