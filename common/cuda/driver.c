#include "common/cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>

#include "common/base/util.h"

struct cuda_driver cuda;
static struct error load_error;

static void load(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        error_format(&load_error, -ENODEV, 0,
                     "GPU shards need the NVIDIA driver, but libcuda.so.1 did not load: %s",
                     dlerror());
        return;
    }
    struct cuda_driver table;
    const char *missing = symbols_find(library, SYMBOL_NAMES(CUDA_FUNCTIONS), &table);
    if (!missing)
        missing = symbols_find(library, (const char *const[]){"cuEventElapsedTime", NULL},
                               &table.elapsed_time);
    if (missing) {
        error_format(&load_error, -ENODEV, 0, "libcuda.so.1 lacks %s; upgrade the NVIDIA driver",
                     missing);
        return;
    }
    cuda = table;
    CUDA_CALL(&load_error, cuInit, 0);
}

int cuda_load(struct error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (load_error.code)
        *err = load_error;
    return load_error.code;
}

int cuda_check(CUresult result, const char *call, struct error *err) {
    if (result == CUDA_SUCCESS)
        return 0;
    const char *name = NULL;
    if (cuda.cuGetErrorName(result, &name) != CUDA_SUCCESS || !name)
        name = "an unknown error";
    return error_set(err, -EIO, "%s failed with %s (%d)", call, name, (int)result);
}

static pthread_mutex_t primary_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct {
    CUcontext context;
    uint64_t references;
} primaries[256];

static bool is_device(CUdevice device) {
    return device >= 0 && (size_t)device < COUNT_OF(primaries);
}

int cuda_primary_context(CUdevice device, CUcontext *context, struct error *err) {
    if (!is_device(device))
        return error_set(err, -ENODEV, "there is no CUDA device %d", device);
    pthread_mutex_lock(&primary_mutex);
    bool held = primaries[device].references > 0;
    primaries[device].references += held;
    *context = primaries[device].context;
    pthread_mutex_unlock(&primary_mutex);
    if (held)
        return 0;
    /* Creating a context takes long, so the mutex is not held, and other GPUs need not wait. */
    int r = CUDA_CALL(err, cuDevicePrimaryCtxRetain, context, device);
    if (r < 0)
        return r;
    pthread_mutex_lock(&primary_mutex);
    held = primaries[device].references++ > 0;
    primaries[device].context = *context;
    pthread_mutex_unlock(&primary_mutex);
    if (held)
        cuda.cuDevicePrimaryCtxRelease(device);
    return 0;
}

void cuda_release_context(CUdevice device) {
    pthread_mutex_lock(&primary_mutex);
    bool last = --primaries[device].references == 0;
    pthread_mutex_unlock(&primary_mutex);
    if (last)
        cuda.cuDevicePrimaryCtxRelease(device);
}

bool cuda_has_context(CUdevice device) {
    pthread_mutex_lock(&primary_mutex);
    bool held = is_device(device) && primaries[device].references > 0;
    pthread_mutex_unlock(&primary_mutex);
    return held;
}

static _Thread_local unsigned entered;
static _Thread_local CUstreamCaptureMode outer_mode;

int cuda_enter(CUcontext context, struct error *err) {
    int r = CUDA_CALL(err, cuCtxPushCurrent, context);
    if (r == 0 && entered++ == 0) {
        outer_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        cuda.cuThreadExchangeStreamCaptureMode(&outer_mode);
    }
    return r;
}

void cuda_leave(void) {
    CUcontext left;
    if (--entered == 0)
        cuda.cuThreadExchangeStreamCaptureMode(&outer_mode);
    cuda.cuCtxPopCurrent(&left);
}

int cuda_find_device(struct span uuid, CUdevice *device, struct error *err) {
    int count = 0, r = CUDA_CALL(err, cuDeviceGetCount, &count);
    for (int ordinal = 0; r == 0 && ordinal < count; ordinal++) {
        CUuuid found;
        if ((r = CUDA_CALL(err, cuDeviceGet, device, ordinal)) == 0 &&
            (r = CUDA_CALL(err, cuDeviceGetUuid_v2, &found, *device)) == 0 &&
            span_equal(uuid, (struct span){(uint8_t *)&found, sizeof found}))
            return 0;
    }
    return r < 0 ? r : error_set(err, -ENODEV, "dcpd cannot see the trainer's GPU");
}
