/* The CUDA driver, loaded at run time so that one build runs with or without a GPU. */
#pragma once

#include <cuda.h>

#include "common/base/error.h"
#include "common/base/symbols.h"
#include "common/base/util.h"

/* cuda.h turns several of these names into versioned ones. The table's fields, the calls and the
 * symbols looked up all go through those macros, so they cannot disagree. */
/* clang-format off */
#define CUDA_FUNCTIONS(X) \
    X(cuInit) \
    X(cuGetErrorName) \
    X(cuDeviceGet) \
    X(cuDeviceGetCount) \
    X(cuDeviceGetUuid_v2) \
    X(cuDeviceGetAttribute) \
    X(cuDevicePrimaryCtxRetain) \
    X(cuDevicePrimaryCtxRelease) \
    X(cuThreadExchangeStreamCaptureMode) \
    X(cuMemGetInfo) \
    X(cuCtxPushCurrent) \
    X(cuCtxPopCurrent) \
    X(cuPointerGetAttributes) \
    X(cuMemGetAddressRange) \
    X(cuIpcGetMemHandle) \
    X(cuIpcOpenMemHandle) \
    X(cuIpcCloseMemHandle) \
    X(cuIpcGetEventHandle) \
    X(cuIpcOpenEventHandle) \
    X(cuEventCreate) \
    X(cuEventRecord) \
    X(cuEventSynchronize) \
    X(cuEventDestroy) \
    X(cuStreamCreate) \
    X(cuStreamWaitEvent) \
    X(cuStreamSynchronize) \
    X(cuStreamDestroy) \
    X(cuMemHostRegister) \
    X(cuMemHostUnregister) \
    X(cuMemcpyDtoHAsync) \
    X(cuMemcpyHtoDAsync) \
    X(cuMemcpy2DAsync) \
    X(cuStreamQuery) \
    X(cuPointerGetAttribute) \
    X(cuMemAlloc) \
    X(cuMemFree) \
    X(cuMemCreate) \
    X(cuMemRelease) \
    X(cuMemGetAllocationGranularity) \
    X(cuMemRetainAllocationHandle) \
    X(cuMemExportToShareableHandle) \
    X(cuMemImportFromShareableHandle) \
    X(cuMemAddressReserve) \
    X(cuMemAddressFree) \
    X(cuMemMap) \
    X(cuMemUnmap) \
    X(cuMemSetAccess)
/* clang-format on */

struct cuda_driver {
    CUDA_FUNCTIONS(SYMBOL_FIELD)
    /* This is cuEventElapsedTime. cuda.h maps that name to a symbol that drivers before 570
     * lack. */
    CUresult (*elapsed_time)(float *ms, CUevent start, CUevent end);
};

/* The table is complete once cuda_load() has succeeded. */
extern struct cuda_driver cuda;

/* Loads and initialises the driver once. Callable from any thread. */
int cuda_load(struct error *err);

/* Returns 0, or -EIO with the call's name and result in the message. */
int cuda_check(CUresult result, const char *call, struct error *err);

#define CUDA_CALL(err, name, ...) cuda_check(cuda.name(__VA_ARGS__), #name, err)

/* Retains the device's primary context, and creates it if this process has none there. */
int cuda_primary_context(CUdevice device, CUcontext *context, struct error *err);

/* Undoes one cuda_primary_context(). After the last release, the context's GPU memory is free
 * again. */
void cuda_release_context(CUdevice device);

bool cuda_has_context(CUdevice device);

/* Finds a device by its UUID, since ordinals differ between processes. */
int cuda_find_device(struct span uuid, CUdevice *device, struct error *err);

/* Makes a context current on this thread until cuda_leave(). For that long the thread is in the
 * relaxed capture mode, so that its calls do not break a graph that the trainer is capturing. */
int cuda_enter(CUcontext context, struct error *err);
void cuda_leave(void);
