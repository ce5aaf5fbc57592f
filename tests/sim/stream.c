/* Streams, events and copies. */
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/sim/sim.h"

/* Long enough that a caller which does not wait finds the work undone. It varies, so that streams
 * finish in any order. */
enum {
    START_DELAY_US = 300,
};

/* A week, so that even a few bytes take longer than any handle on a busy machine. */
#define UNPRICED_COPY_US (1000000L * 3600 * 24 * 7)

/* In memory that importers share. */
struct event_page {
    atomic_ulong recorded, completed;
    atomic_long time_us; /* on its stream's clock */
    atomic_bool destroyed;
};

struct CUevent_st {
    struct event_page *page; /* never unmapped, since queued work may outlive the event */
    struct handle handle;
    unsigned flags;
};

struct operation {
    enum {
        COPY,
        RECORD,
        WAIT,
        CALL
    } kind;
    uint8_t *to, *from;
    size_t width, height, to_pitch, from_pitch;
    struct range *device, *host;
    struct CUevent_st event;
    unsigned long number;
    CUhostFn function;
    void *argument;
    TAILQ_ENTRY(operation) link;
};

struct CUstream_st {
    CUcontext context;
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    TAILQ_HEAD(, operation) queue;
    bool ending;
    long time_us; /* what its copies have cost */
    size_t queued_bytes;
};

static void check_alive(const struct CUevent_st *event) {
    if (event->page->destroyed && event->handle.pid != getpid())
        violation("used an imported event that its exporter has destroyed");
}

static void perform(CUstream stream, const struct operation *operation) {
    switch (operation->kind) {
    case COPY:
        await_other_gpus("copy", stream->context->gpu, operation->width);
        stream->time_us += pay_for("copy-us-per-mib", operation->width * operation->height);
        stream->time_us += is_set("", "copy-us-per-mib") ? 0 : UNPRICED_COPY_US;
        for (size_t row = 0; row < operation->height; row++)
            memcpy(operation->to + row * operation->to_pitch,
                   operation->from + row * operation->from_pitch, operation->width);
        operation->device->pending--;
        if (operation->host)
            operation->host->pending--;
        break;
    case RECORD:
        operation->event.page->time_us = stream->time_us;
        operation->event.page->completed = operation->number;
        break;
    case WAIT:
        while (operation->event.page->completed < operation->number &&
               kill(operation->event.handle.pid, 0) == 0)
            usleep(200);
        check_alive(&operation->event);
        break;
    case CALL:
        operation->function(operation->argument);
        break;
    }
}

static void *serve(void *argument) {
    CUstream stream = argument;
    pthread_mutex_lock(&stream->mutex);
    for (bool rested = true; !stream->ending || !TAILQ_EMPTY(&stream->queue);) {
        struct operation *operation = TAILQ_FIRST(&stream->queue);
        if (!operation) {
            pthread_cond_wait(&stream->changed, &stream->mutex);
            rested = true;
            continue;
        }
        pthread_mutex_unlock(&stream->mutex);
        if (rested)
            usleep(START_DELAY_US + (unsigned)random() % (3 * START_DELAY_US));
        rested = false;
        perform(stream, operation);
        pthread_mutex_lock(&stream->mutex);
        stream->queued_bytes -= operation->width * operation->height;
        TAILQ_REMOVE(&stream->queue, operation, link);
        free(operation);
        if (TAILQ_EMPTY(&stream->queue))
            pthread_cond_broadcast(&stream->changed);
    }
    pthread_mutex_unlock(&stream->mutex);
    return NULL;
}

static CUstream stream_new(void) {
    CUstream stream = calloc(1, sizeof *stream);
    if (!stream)
        abort();
    stream->context = current_context();
    pthread_mutex_init(&stream->mutex, NULL);
    pthread_cond_init(&stream->changed, NULL);
    TAILQ_INIT(&stream->queue);
    pthread_create(&stream->thread, NULL, serve, stream);
    return stream;
}

static CUstream resolve(CUstream stream) {
    CUcontext context = current_context();
    if (!stream && !context->default_stream)
        context->default_stream = stream_new();
    if (stream && stream->context != context)
        violation("used a stream outside its context");
    return stream ? stream : context->default_stream;
}

static CUresult enqueue(CUstream stream, const struct operation *operation) {
    struct operation *queued = malloc(sizeof *queued);
    if (!queued)
        abort();
    *queued = *operation;
    stream = resolve(stream);
    pthread_mutex_lock(&stream->mutex);
    TAILQ_INSERT_TAIL(&stream->queue, queued, link);
    if ((stream->queued_bytes += operation->width * operation->height) > 16 * MIB)
        trace("long-queue");
    pthread_cond_broadcast(&stream->changed);
    pthread_mutex_unlock(&stream->mutex);
    return CUDA_SUCCESS;
}

static CUresult drain(CUstream stream) {
    stream = resolve(stream);
    pthread_mutex_lock(&stream->mutex);
    while (!TAILQ_EMPTY(&stream->queue))
        pthread_cond_wait(&stream->changed, &stream->mutex);
    pthread_mutex_unlock(&stream->mutex);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ADMIT(true);
    if (flags != CU_STREAM_NON_BLOCKING)
        violation("a blocking stream would hold up the trainer's default stream");
    *stream = stream_new();
    return CUDA_SUCCESS;
}

/* If this call fails, the stream has stopped for good. */
CUresult cuStreamSynchronize(CUstream stream) {
    CUresult admitted = admit(__func__, true);
    if (admitted == CUDA_ERROR_INVALID_CONTEXT || admitted == CUDA_ERROR_NOT_INITIALIZED)
        return admitted;
    check_capture_mode();
    stream = resolve(stream);
    pthread_mutex_lock(&stream->mutex);
    if (stream->queued_bytes)
        trace("spin");
    pthread_mutex_unlock(&stream->mutex);
    drain(stream);
    return admitted;
}

CUresult cuStreamQuery(CUstream stream) {
    ADMIT(true);
    stream = resolve(stream);
    pthread_mutex_lock(&stream->mutex);
    bool idle = TAILQ_EMPTY(&stream->queue);
    pthread_mutex_unlock(&stream->mutex);
    return idle ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamDestroy(CUstream stream) {
    ADMIT(true);
    pthread_mutex_lock(&stream->mutex);
    stream->ending = true;
    pthread_cond_broadcast(&stream->changed);
    pthread_mutex_unlock(&stream->mutex);
    pthread_join(stream->thread, NULL);
    free(stream);
    return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
    ADMIT(true);
    return enqueue(stream,
                   &(struct operation){.kind = CALL, .function = function, .argument = argument});
}

static CUevent event_new(int descriptor, struct handle handle, unsigned flags) {
    CUevent event = malloc(sizeof *event);
    if (!event)
        abort();
    *event = (struct CUevent_st){
        mmap(NULL, sizeof *event->page, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0), handle,
        flags};
    return event;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ADMIT(true);
    if ((flags & CU_EVENT_INTERPROCESS) && !(flags & CU_EVENT_DISABLE_TIMING))
        return CUDA_ERROR_INVALID_VALUE;
    struct handle handle = {.pid = getpid(), .gpu = current_context()->gpu};
    handle.descriptor = share_create(sizeof(struct event_page), &handle.id);
    *event = event_new(handle.descriptor, handle, flags);
    return CUDA_SUCCESS;
}

CUresult cuIpcGetEventHandle(CUipcEventHandle *out, CUevent event) {
    ADMIT(true);
    if (!(event->flags & CU_EVENT_INTERPROCESS))
        return CUDA_ERROR_INVALID_HANDLE;
    memset(out, 0, sizeof *out);
    memcpy(out, &event->handle, sizeof event->handle);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenEventHandle(CUevent *event, CUipcEventHandle given) {
    ADMIT(true);
    struct handle handle;
    memcpy(&handle, &given, sizeof handle);
    if (handle.pid == getpid())
        return CUDA_ERROR_INVALID_CONTEXT;
    int descriptor = share_open(&handle);
    if (descriptor < 0)
        return CUDA_ERROR_INVALID_HANDLE;
    *event = event_new(descriptor, handle, 0);
    close(descriptor);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ADMIT(true);
    if (event->handle.gpu != current_context()->gpu)
        return CUDA_ERROR_INVALID_HANDLE;
    return enqueue(stream, &(struct operation){
                               .kind = RECORD, .event = *event, .number = ++event->page->recorded});
}

/* Binds to the latest record at this moment; without one, there is nothing to wait for. */
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ADMIT(true);
    check_alive(event);
    if (flags)
        return CUDA_ERROR_INVALID_VALUE;
    if (is_set("", "no-waits"))
        return CUDA_SUCCESS;
    return enqueue(stream, &(struct operation){
                               .kind = WAIT, .event = *event, .number = event->page->recorded});
}

CUresult cuEventSynchronize(CUevent event) {
    ADMIT(true);
    check_capture_mode();
    unsigned long number = event->page->recorded;
    if (event->page->completed < number && !(event->flags & CU_EVENT_BLOCKING_SYNC))
        trace("spin");
    while (event->page->completed < number)
        usleep(200);
    return CUDA_SUCCESS;
}

/* This is exported under the unversioned name, which every driver has. */
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end);
CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end) {
    ADMIT(true);
    if ((start->flags | end->flags) & CU_EVENT_DISABLE_TIMING)
        return CUDA_ERROR_INVALID_HANDLE;
    if (end->page->completed < end->page->recorded)
        return CUDA_ERROR_NOT_READY;
    *ms = (float)(end->page->time_us - start->page->time_us) / 1000;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    ADMIT(true);
    check_alive(event);
    if (event->handle.pid == getpid()) {
        event->page->destroyed = true;
        close(event->handle.descriptor);
    }
    free(event);
    return CUDA_SUCCESS;
}

struct side {
    uintptr_t address;
    size_t pitch;
};

static CUresult copy(struct side device, struct side host, size_t width, size_t height,
                     bool to_host, CUstream stream) {
    struct range *range = range_find(device.address, (height - 1) * device.pitch + width, true);
    if (!range || range->context != current_context())
        violation("copied outside an allocation of the current context");
    if (range->kind == RESERVED &&
        !chunks_cover(device.address, (height - 1) * device.pitch + width))
        violation("copied to or from addresses without an accessible chunk");
    trace("copy");
    struct range *pinned = range_find(host.address, (height - 1) * host.pitch + width, false);
    if (!pinned && range_find(host.address, 1, false))
        violation("a copy reaches beyond the pin that it starts in");
    if (!pinned && width >= MIB)
        trace("unpinned-copy");
    uint8_t *on_device = range->bytes + (device.address - range->address);
    uint8_t *on_host = (uint8_t *)host.address;
    range->pending++;
    if (pinned)
        pinned->pending++;
    enqueue(stream,
            &(struct operation){COPY, to_host ? on_host : on_device, to_host ? on_device : on_host,
                                width, height, to_host ? host.pitch : device.pitch,
                                to_host ? device.pitch : host.pitch, range, .host = pinned});
    /* The real driver stages pageable memory before it returns. */
    return pinned ? CUDA_SUCCESS : drain(stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    ADMIT(true);
    return copy((struct side){from, 0}, (struct side){(uintptr_t)to, 0}, size, 1, true, stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    ADMIT(true);
    return copy((struct side){to, 0}, (struct side){(uintptr_t)from, 0}, size, 1, false, stream);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *rows, CUstream stream) {
    ADMIT(true);
    size_t width = rows->WidthInBytes;
    if (rows->srcMemoryType == rows->dstMemoryType || MIN(rows->srcPitch, rows->dstPitch) < width ||
        MAX(rows->srcPitch, rows->dstPitch) > INT32_MAX)
        return CUDA_ERROR_INVALID_VALUE;
    if (rows->srcMemoryType == CU_MEMORYTYPE_DEVICE)
        return copy((struct side){rows->srcDevice, rows->srcPitch},
                    (struct side){(uintptr_t)rows->dstHost, rows->dstPitch}, width, rows->Height,
                    true, stream);
    return copy((struct side){rows->dstDevice, rows->dstPitch},
                (struct side){(uintptr_t)rows->srcHost, rows->srcPitch}, width, rows->Height, false,
                stream);
}
