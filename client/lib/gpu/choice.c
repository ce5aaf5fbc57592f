#include "client/lib/gpu/choice.h"

#include <stdio.h>
#include <unistd.h>

/* The worker's context takes about 500 MiB, and training must keep room for its peaks. */
#define FREE_FOR_A_CONTEXT (2 * GIB)
#define CONTEXT_BYTES (512 * MIB)

/* A state that has changed by such a factor gets a new trial, since the result may now be
 * different. */
enum {
    GROWTH_FOR_A_NEW_TRIAL = 4,
    SPLITTING_FOR_A_NEW_TRIAL = 2,
};

static bool is_under_mps(CUdevice device) {
    int enabled;
    if (cuda.cuDeviceGetAttribute(&enabled, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, device) ==
        CUDA_SUCCESS)
        return enabled;
    /* Drivers before 545 lack the attribute, so look for the MPS daemon where their clients do. */
    const char *folder = getenv("CUDA_MPS_PIPE_DIRECTORY");
    char path[4096];
    snprintf(path, sizeof path, "%s/control", folder ? folder : "/tmp/nvidia-mps");
    return access(path, F_OK) == 0;
}

/* A GPU that was full once stays so. Otherwise the memory that the worker gives back would make the
 * next call choose the worker again. */
static bool is_full(struct gpu_choice *choice, CUdevice device) {
    size_t unused, total;
    bool has_context = choice->transport_status[device][TRANSPORT_IPC] == TRANSPORT_WORKS ||
                       choice->transport_status[device][TRANSPORT_VMM] == TRANSPORT_WORKS;
    if (!choice->was_full[device] && cuda.cuMemGetInfo(&unused, &total) == CUDA_SUCCESS)
        choice->was_full[device] = unused + (has_context ? CONTEXT_BYTES : 0) < FREE_FOR_A_CONTEXT;
    return choice->was_full[device];
}

const char *choice_rules_out_worker(struct gpu_choice *choice, CUdevice device, uint64_t bytes) {
    if (bytes / GROWTH_FOR_A_NEW_TRIAL < choice->slower_at_bytes)
        return choice->slower.message;
    if (is_under_mps(device))
        return "under MPS, a CUDA worker that is killed could harm the trainers";
    if (is_full(choice, device))
        return "the GPU has under 2 GiB to spare, and the CUDA worker's context would take from "
               "that";
    return NULL;
}

bool choice_needs_trial(const struct gpu_choice *choice, uint64_t bytes, uint64_t handles) {
    return !choice->bytes_per_handle ||
           bytes / handles < choice->bytes_per_handle / SPLITTING_FOR_A_NEW_TRIAL;
}
