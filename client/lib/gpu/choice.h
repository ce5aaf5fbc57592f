/* What a connection has learnt of its transports, and how DCPD_GPU_TRANSPORT=auto chooses by that.
 */
#pragma once

#include "common/cuda/lane.h"
#include "common/cuda/transport.h"

enum trust {
    TRUST_UNKNOWN,
    TRUST_WORKS,
    TRUST_FAILS
};

/* A zeroed one knows nothing. */
struct gpu_choice {
    bool remote; /* the daemon is on another node */

    /* By the GPU's ordinal. */
    enum trust trust[MAX_LANES][TRANSPORT_COPY];
    bool was_full[MAX_LANES];

    uint64_t slower_at_bytes;   /* of the last call that the worker declined as slower, or 0 */
    uint64_t bytes_per_handle;  /* of the last one that passed its trial, or 0 */
    struct error slower, fault; /* what the worker said, when it declined and when it failed */
    bool warned;

    /* Where this process pins staging buffers ahead of their use. */
    CUcontext context;
    CUdevice device;
};

/* Why the worker is not to get a context on this GPU for a call with that many bytes; or NULL. The
 * GPU's context is current. */
const char *choice_rules_out_worker(struct gpu_choice *choice, CUdevice device, uint64_t bytes);

bool choice_needs_trial(const struct gpu_choice *choice, uint64_t bytes, uint64_t handles);
