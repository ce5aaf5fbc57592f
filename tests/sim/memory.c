/* Device memory, its IPC handles, and pinned host memory. */
#include <sched.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/sim/sim.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, range) ranges = TAILQ_HEAD_INITIALIZER(ranges);

struct range *range_find(uintptr_t address, size_t size, bool device) {
    struct range *range;
    pthread_mutex_lock(&mutex);
    TAILQ_FOREACH(range, &ranges, link)
        if ((range->context != NULL) == device && address >= range->address &&
            address + size <= range->address + range->size)
            break;
    pthread_mutex_unlock(&mutex);
    return range;
}

static struct range *range_new(size_t size) {
    struct range *range = calloc(1, sizeof *range);
    if (!range)
        abort();
    range->size = size;
    return range;
}

/* The mutex is held. The address is a reservation that faults; the bytes are mapped elsewhere. */
static struct range *add_device_range(int descriptor, uint64_t id, size_t size) {
    struct range *range = range_new(size);
    range->address = (uintptr_t)mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    range->bytes =
        descriptor < 0
            ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
            : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    range->context = current_context();
    range->descriptor = descriptor;
    range->id = id;
    TAILQ_INSERT_TAIL(&ranges, range, link);
    return range;
}

/* The mutex is held. */
static void drop(struct range *range) {
    if (range->pending)
        violation("memory was released while a copy was queued on it");
    TAILQ_REMOVE(&ranges, range, link);
    if (range->context) {
        munmap((void *)range->address, range->size);
        munmap(range->bytes, range->size);
        if (range->descriptor >= 0)
            close(range->descriptor);
    }
    free(range);
}

struct range *range_reserve(size_t size) {
    pthread_mutex_lock(&mutex);
    struct range *range = add_device_range(-1, 0, size);
    range->kind = RESERVED;
    pthread_mutex_unlock(&mutex);
    return range;
}

void range_release(struct range *range) {
    pthread_mutex_lock(&mutex);
    drop(range);
    pthread_mutex_unlock(&mutex);
}

static CUresult allocate(CUdeviceptr *address, size_t size, int kind) {
    uint64_t id;
    int descriptor = share_create(size, &id);
    pthread_mutex_lock(&mutex);
    struct range *range = add_device_range(descriptor, id, size);
    range->kind = kind;
    *address = range->address;
    pthread_mutex_unlock(&mutex);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    ADMIT(true);
    return allocate(address, size, PLAIN);
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) {
    (void)stream;
    ADMIT(true);
    return allocate(address, size, POOLED);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags) {
    ADMIT(true);
    return flags ? allocate(address, size, MANAGED) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemFree(CUdeviceptr address) {
    ADMIT(true);
    check_capture_mode();
    struct range *range = range_find(address, 1, true);
    if (!range || range->address != address || range->opens || range->kind == RESERVED)
        return CUDA_ERROR_INVALID_VALUE;
    /* Importers hold a shared lock, which their death releases. */
    if (flock(range->descriptor, LOCK_EX | LOCK_NB) < 0)
        violation("memory was freed while another process had it open");
    range_release(range);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
    ADMIT(true);
    const struct range *range = range_find(address, 1, true);
    if (!range)
        return CUDA_ERROR_NOT_FOUND;
    *base = range->address;
    *size = range->size;
    return CUDA_SUCCESS;
}

/* Like the real driver, this succeeds with zeros for an address that it does not know. */
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **answers,
                                CUdeviceptr address) {
    ADMIT(false);
    const struct range *range = range_find(address, 1, true);
    for (unsigned i = 0; i < count; i++) {
        if (names[i] == CU_POINTER_ATTRIBUTE_CONTEXT)
            *(CUcontext *)answers[i] = range && range->kind <= MANAGED ? range->context : NULL;
        else if (names[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
            *(CUdeviceptr *)answers[i] = range ? range->address : 0;
        else if (names[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
            *(size_t *)answers[i] = range ? range->size : 0;
        else if (names[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *(int *)answers[i] = range ? ordinal_of(range->context) : -2;
        else if (names[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned *)answers[i] = range ? CU_MEMORYTYPE_DEVICE : 0;
        else if (names[i] == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)
            *(bool *)answers[i] = range && range->kind == PLAIN;
        else
            return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

/* An interior address gives the handle of its whole allocation. */
CUresult cuIpcGetMemHandle(CUipcMemHandle *out, CUdeviceptr address) {
    ADMIT(true);
    const struct range *range = range_find(address, 1, true);
    if (!range || range->kind != PLAIN || range->opens || range->context != current_context())
        return CUDA_ERROR_INVALID_VALUE;
    struct handle handle = {getpid(), range->descriptor, range->context->gpu, range->id,
                            range->size};
    memset(out, 0, sizeof *out);
    memcpy(out, &handle, sizeof handle);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle given, unsigned flags) {
    ADMIT(true);
    struct handle handle;
    memcpy(&handle, &given, sizeof handle);
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return CUDA_ERROR_INVALID_VALUE;
    if (handle.pid == getpid() || handle.gpu != current_context()->gpu)
        return CUDA_ERROR_INVALID_CONTEXT;
    pay_for("open-us", MIB);
    struct range *range;
    pthread_mutex_lock(&mutex);
    TAILQ_FOREACH(range, &ranges, link)
        if (range->opens && range->id == handle.id)
            break;
    uint64_t other;
    int descriptor = range                  ? -1
                     : is_set("", "garble") ? share_create(handle.size, &other)
                                            : share_open(&handle);
    if (descriptor >= 0) {
        flock(descriptor, LOCK_SH);
        range = add_device_range(descriptor, handle.id, handle.size);
    }
    if (range) {
        range->opens++;
        *address = range->address;
        trace("open");
    }
    pthread_mutex_unlock(&mutex);
    return range ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ADMIT(true);
    struct range *range = range_find(address, 1, true);
    if (!range || range->address != address || !range->opens)
        violation("closed a handle that was not open");
    pthread_mutex_lock(&mutex);
    if (--range->opens == 0)
        drop(range);
    trace("close");
    pthread_mutex_unlock(&mutex);
    return CUDA_SUCCESS;
}

static bool is_staging_buffer(void *data) {
    char line[512];
    FILE *maps = fopen("/proc/self/maps", "re");
    bool found = false;
    while (maps && !found && fgets(line, sizeof line, maps)) {
        char *end;
        uintptr_t low = strtoul(line, &end, 16), high = strtoul(end + 1, NULL, 16);
        found = low <= (uintptr_t)data && (uintptr_t)data < high && strstr(line, "dcpd-staging");
    }
    if (maps)
        fclose(maps);
    return found;
}

CUresult cuMemHostRegister(void *data, size_t size, unsigned flags) {
    ADMIT(true);
    if (range_find((uintptr_t)data, 1, false) || range_find((uintptr_t)data + size - 1, 1, false))
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    if (!(flags & CU_MEMHOSTREGISTER_PORTABLE))
        violation("a staging buffer serves every GPU, so it must be pinned as portable");
    if (size > (size_t)number_in("pin-limit-mib", 2048) * MIB)
        return CUDA_ERROR_INVALID_VALUE;
    check_capture_mode();
    await_other_gpus("pin", current_context()->gpu, size);
    pay_for("pin-us-per-mib", size);
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) == 0 && CPU_COUNT(&cpus) == 1)
        trace("bound");
    struct range *range = range_new(size);
    range->address = (uintptr_t)data;
    range->bytes = data;
    pthread_mutex_lock(&mutex);
    TAILQ_INSERT_TAIL(&ranges, range, link);
    pthread_mutex_unlock(&mutex);
    trace(is_staging_buffer(data) ? "pin" : "pin-other");
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *data) {
    ADMIT(true);
    struct range *range = range_find((uintptr_t)data, 1, false);
    if (!range)
        return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    pthread_mutex_lock(&mutex);
    drop(range);
    pthread_mutex_unlock(&mutex);
    return CUDA_SUCCESS;
}
