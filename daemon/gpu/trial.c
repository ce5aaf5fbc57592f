#include "daemon/gpu/trial.h"

#include "common/base/machine.h"
#include "common/base/text.h"
#include "common/cuda/pins.h"
#include "common/cuda/transport.h"
#include "daemon/service/log.h"

/* Copies of this size reach the bus's full rate. */
#define SAMPLE_BYTES (4 * MIB)

enum {
    SAMPLE_COPIES = 4,
    COPY_PER_HANDLE_TIME = 10,
};

static const struct imported_allocation *largest_allocation(const struct imports *imports) {
    const struct imported_allocation *largest = imports->allocations.at;
    for (size_t i = 1; i < imports->allocations.count; i++)
        if (imports->allocations.at[i].size > largest->size)
            largest = &imports->allocations.at[i];
    return largest;
}

/* Uses the GPU's clock, which leaves out the wait for the trainer's work. The context is
 * current. */
static int time_copies(struct gpu_queue *queue, CUdeviceptr from, void *to, size_t size, float *ms,
                       struct error *err) {
    CUevent start = NULL, end = NULL;
    int r = CUDA_CALL(err, cuEventCreate, &start, CU_EVENT_DEFAULT);
    if (r == 0 && (r = CUDA_CALL(err, cuEventCreate, &end, CU_EVENT_DEFAULT)) == 0)
        r = CUDA_CALL(err, cuEventRecord, start, queue->stream);
    for (unsigned i = 0; r == 0 && i < SAMPLE_COPIES; i++)
        r = CUDA_CALL(err, cuMemcpyDtoHAsync, to, from, size, queue->stream);
    if (r == 0)
        r = CUDA_CALL(err, cuEventRecord, end, queue->stream);
    struct error later;
    int waited = gpu_queue_wait(queue, r < 0 ? &later : err);
    if (r == 0 && (r = waited) == 0)
        r = cuda_check(cuda.elapsed_time(ms, start, end), "cuEventElapsedTime", err);
    if (start)
        cuda.cuEventDestroy(start);
    if (end)
        cuda.cuEventDestroy(end);
    return r;
}

static int measure_bus(struct imports *imports, double *ms_per_byte, struct error *err) {
    const struct imported_allocation *source = largest_allocation(imports);
    struct gpu_queue *queue = &imports->queues.at[source->queue];
    size_t size = MIN(source->size, SAMPLE_BYTES);
    struct mapping *scratch = mapping_new_private(size);
    if (!scratch)
        return error_memory(err);
    /* If this memory cannot be pinned, neither can the staging buffers, so the measured rate still
     * applies. */
    pin_now(scratch, queue->context, queue->device, err);
    float ms = 0;
    int r = cuda_enter(queue->context, err);
    if (r == 0) {
        r = time_copies(queue, source->base, scratch->data, size, &ms, err);
        cuda_leave();
    }
    *ms_per_byte = ms / (double)(SAMPLE_COPIES * size);
    mapping_unref(scratch);
    return r;
}

static int count_bytes(const struct imports *imports, const Pb__Transfer *transfer, uint64_t *bytes,
                       struct error *err) {
    int r = 0;
    for (size_t i = 0; r == 0 && i <= transfer->n_direct_copies; i++) {
        struct regions regions = {0};
        r = imports_find_regions(imports, i ? transfer->direct_copies[i - 1] : transfer, &regions,
                                 err);
        *bytes += r < 0 ? 0 : regions_size(&regions);
        regions_free(&regions);
    }
    return r;
}

int trial_run(struct imports *imports, const Pb__Transfer *transfer, int socket,
              struct error *err) {
    const Pb__GpuShards *message = transfer->gpu;
    uint64_t bytes = 0, started = now_us();
    int r = imports_open_memory(imports, message, socket, err);
    double opening_ms = (double)(now_us() - started) / 1e3, ms_per_byte = 0;
    if (r < 0 || (r = imports_check_probes(imports, message, err)) < 0 ||
        (r = count_bytes(imports, transfer, &bytes, err)) < 0 ||
        (r = measure_bus(imports, &ms_per_byte, err)) < 0)
        return r;
    started = now_us();
    if (!imports_close_memory(imports))
        return error_set(err, -EIO, "a handle did not close");
    double closing_ms = (double)(now_us() - started) / 1e3, copy_ms = ms_per_byte * (double)bytes;

    size_t handles = 0;
    for (size_t i = 0; i < message->n_allocations; i++)
        handles += MAX(message->allocations[i]->n_chunks, 1);
    error_format(err, DECLINED_AS_SLOWER, 0,
                 "%zu handles take %.1f ms to open and %.1f ms to close, and the copy of %s takes "
                 "%.1f ms",
                 handles, opening_ms, closing_ms, show_size(bytes).text, copy_ms);
    log_line(LOG_INFO, "CUDA worker: %s", err->message);
    return (opening_ms + closing_ms) * COPY_PER_HANDLE_TIME > copy_ms ? DECLINED_AS_SLOWER : 0;
}
