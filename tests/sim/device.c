/* Devices, contexts, and the simulator's own services. */
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "tests/sim/sim.h"

static struct CUctx_st contexts[8];
static int device_count;
static pid_t initialised_in;
static atomic_bool poisoned;
static _Thread_local CUcontext stack[8];
static _Thread_local size_t depth;

static bool in_folder(char *path, const char *prefix, const char *name) {
    const char *folder = getenv("DCPD_SIM_FOLDER");
    return folder && snprintf(path, PATH_MAX, "%s/%s%s", folder, prefix, name) > 0;
}

static void append(const char *file, const char *what) {
    char path[PATH_MAX];
    int log = in_folder(path, "", file) ? open(path, O_WRONLY | O_CREAT | O_APPEND, 0600) : -1;
    if (log >= 0) {
        dprintf(log, "%d %s\n", getpid(), what);
        close(log);
    }
}

void trace(const char *what) {
    append("trace", what);
}

void violation(const char *what) {
    fprintf(stderr, "simulated CUDA: %s\n", what);
    append("violations", what);
    abort();
}

bool is_set(const char *prefix, const char *name) {
    char path[PATH_MAX];
    return in_folder(path, prefix, name) && access(path, F_OK) == 0;
}

long number_in(const char *name, long otherwise) {
    char path[PATH_MAX], text[24] = "";
    int file = in_folder(path, "", name) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (file < 0)
        return otherwise;
    long number = read(file, text, sizeof text - 1) > 0 ? strtol(text, NULL, 10) : otherwise;
    close(file);
    return number;
}

long pay_for(const char *name, size_t bytes) {
    long us = number_in(name, 0) * (long)bytes / (long)MIB;
    if (us)
        usleep((unsigned)us);
    return us;
}

void await_other_gpus(const char *activity, int gpu, size_t bytes) {
    enum {
        TIMEOUT_MS = 30000
    };
    long wanted = bytes < MIB ? 0 : number_in("together", 0);
    if (wanted)
        append((char[]){activity[0], '-', (char)('0' + gpu), 0}, activity);
    for (int waited = 0; wanted; waited += 5, usleep(5000)) {
        long found = 0;
        for (size_t other = 0; other < COUNT_OF(contexts); other++)
            found += is_set((char[]){activity[0], '-', 0}, (char[]){(char)('0' + other), 0});
        if (found >= wanted)
            return;
        if (waited > TIMEOUT_MS)
            violation("one GPU's work waited for another's");
    }
}

static _Thread_local CUstreamCaptureMode capture_mode;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode earlier = capture_mode;
    capture_mode = *mode;
    *mode = earlier;
    return CUDA_SUCCESS;
}

void check_capture_mode(void) {
    if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED && is_set("", "capturing"))
        violation("a call in the global mode broke the capture of a graph");
}

static bool counts_down_to_zero(void) {
    char path[PATH_MAX], text[16] = "";
    int file = in_folder(path, "", "countdown") ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0)
        return false;
    flock(file, LOCK_EX);
    long left = pread(file, text, sizeof text - 1, 0) > 0 ? strtol(text, NULL, 10) - 1 : -1;
    dprintf(file, "%-12ld", left);
    close(file);
    return left == 0;
}

CUresult admit(const char *call, bool needs_context) {
    if (initialised_in != getpid())
        return CUDA_ERROR_NOT_INITIALIZED;
    if (is_set("poison-", call))
        poisoned = true;
    if (poisoned)
        return CUDA_ERROR_ILLEGAL_ADDRESS;
    if (is_set("fail-", call) || counts_down_to_zero())
        return CUDA_ERROR_UNKNOWN;
    return needs_context && !depth ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

int share_create(size_t size, uint64_t *id) {
    char name[64];
    if (getrandom(id, sizeof *id, 0) < 0)
        abort();
    snprintf(name, sizeof name, "sim-%" PRIx64, *id);
    int descriptor = memfd_create(name, MFD_CLOEXEC);
    if (descriptor < 0 || ftruncate(descriptor, (off_t)size) < 0)
        abort();
    return descriptor;
}

int share_open(const struct handle *handle) {
    char path[64], name[64], target[128] = "";
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle->pid, handle->descriptor);
    snprintf(name, sizeof name, "sim-%" PRIx64, handle->id);
    if (readlink(path, target, sizeof target - 1) > 0 && strstr(target, name))
        return open(path, O_RDWR | O_CLOEXEC);
    /* A dying process has closed its standard error too, so this tells a death from a freed
     * handle. */
    snprintf(path, sizeof path, "/proc/%d/fd/2", handle->pid);
    if (readlink(path, target, sizeof target - 1) > 0)
        violation("opened a handle whose memory or event has been freed");
    return -1;
}

CUcontext current_context(void) {
    return stack[depth - 1];
}

int ordinal_of(CUcontext context) {
    return (int)(context - contexts);
}

CUresult cuInit(unsigned flags) {
    if (flags)
        return CUDA_ERROR_INVALID_VALUE;
    if (initialised_in)
        return initialised_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
    const char *list = getenv("DCPD_SIM_DEVICES");
    for (list = list ? list : "0"; *list && device_count < (int)COUNT_OF(contexts); list++)
        if (*list != ',')
            contexts[device_count++].gpu = *list - '0';
    initialised_in = getpid();
    return device_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult result, const char **name) {
    *name = result == CUDA_ERROR_ILLEGAL_ADDRESS   ? "CUDA_ERROR_ILLEGAL_ADDRESS"
            : result == CUDA_ERROR_INVALID_CONTEXT ? "CUDA_ERROR_INVALID_CONTEXT"
            : result == CUDA_ERROR_INVALID_VALUE   ? "CUDA_ERROR_INVALID_VALUE"
            : result == CUDA_ERROR_UNKNOWN         ? "CUDA_ERROR_UNKNOWN"
                                                   : NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count) {
    ADMIT(false);
    *count = device_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ADMIT(false);
    *device = ordinal;
    return ordinal >= 0 && ordinal < device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    ADMIT(false);
    memset(uuid, 'A' + contexts[device].gpu, sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ADMIT(false);
    if (attribute == CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID ||
        attribute == CU_DEVICE_ATTRIBUTE_MPS_ENABLED) {
        *value = attribute == CU_DEVICE_ATTRIBUTE_MPS_ENABLED ? is_set("", "mps")
                                                              : (int)number_in("numa-node", 0);
        return CUDA_SUCCESS;
    }
    if (attribute != CU_DEVICE_ATTRIBUTE_COMPUTE_MODE || device >= device_count)
        return CUDA_ERROR_INVALID_VALUE;
    *value = is_set("", "exclusive") ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS : CU_COMPUTEMODE_DEFAULT;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ADMIT(false);
    char line[32];
    snprintf(line, sizeof line, "context-%d", contexts[device].gpu);
    if (contexts[device].references++ == 0)
        trace(line);
    *context = &contexts[device];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    char line[32];
    snprintf(line, sizeof line, "released-%d", contexts[device].gpu);
    int left = --contexts[device].references;
    if (left < 0)
        violation("released a context that was not retained");
    if (left == 0)
        trace(line);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *unused, size_t *total) {
    ADMIT(true);
    *total = 80 * GIB;
    *unused = (size_t)number_in("free-mib", 40000) * MIB;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ADMIT(false);
    if (depth == COUNT_OF(stack))
        violation("contexts are pushed and never popped");
    if (!context->references)
        violation("used a context that has been released");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    if (!depth)
        violation("popped a context that was not pushed");
    *context = stack[--depth];
    return CUDA_SUCCESS;
}
