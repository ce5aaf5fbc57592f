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

int cuda_primary_context(CUdevice device, CUcontext *context, struct error *err) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static CUcontext contexts[256];
    if (device < 0 || (size_t)device >= COUNT_OF(contexts))
        return error_set(err, -ENODEV, "there is no CUDA device %d", device);
    pthread_mutex_lock(&mutex);
    int r =
        contexts[device] ? 0 : CUDA_CALL(err, cuDevicePrimaryCtxRetain, &contexts[device], device);
    *context = contexts[device];
    pthread_mutex_unlock(&mutex);
    return r;
}

int cuda_enter(CUcontext context, struct error *err) {
    return CUDA_CALL(err, cuCtxPushCurrent, context);
}

void cuda_leave(void) {
    CUcontext left;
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
