#include "client/lib/gpu/samples.h"

#include "client/lib/gpu/internal.h"
#include "client/lib/state/sample.h"
#include "client/lib/state/wire.h"
#include "common/cuda/pins.h"

/* A copy into memory that is not pinned returns only when it is done. From this many shards on,
 * pinning costs less than those waits. */
enum {
    SHARDS_WORTH_PINNING = 64
};

struct sampling {
    CUstream stream;
    uint8_t *sample;
    struct error *err;
    uint64_t begin; /* the stream offset that goes to the start of `sample` */
};

static int queue_sample_rows(void *context, const struct rows *rows) {
    const struct sampling *sampling = context;
    return gpu_copy_rows_async(rows, sampling->sample + (rows->stream - sampling->begin), true,
                               sampling->stream, sampling->err);
}

/* Waits even after a failure `r`, since the queued copies still write to the buffer. */
static int finish_copies(const struct sampling *sampling, int r) {
    struct error ignored;
    int waited = CUDA_CALL(r < 0 ? &ignored : sampling->err, cuStreamSynchronize, sampling->stream);
    return r < 0 ? r : waited;
}

static uint32_t source_of(const struct gpu_shards *gpu, uint32_t shard) {
    return gpu->ranges.at[gpu->shards[shard].range].source;
}

/* The source's context is current. */
static int sample_source(const struct gpu_shards *gpu, uint32_t source, const vec_u32 *shards,
                         struct buffer *samples, struct error *err) {
    struct sampling sampling = {gpu->sources.at[source].stream, samples->at, err, 0};
    size_t count = 0;
    for (size_t i = 0; i < shards->count; i++)
        count += source_of(gpu, shards->at[i]) == source;
    if (!count)
        return 0;
    bool pinned = count >= SHARDS_WORTH_PINNING &&
                  cuda.cuMemHostRegister(samples->at, samples->count,
                                         CU_MEMHOSTREGISTER_PORTABLE) == CUDA_SUCCESS;
    int r = 0;
    for (size_t i = 0; r == 0 && i < shards->count; i++) {
        struct shard_memory memory;
        state_shard_memory(gpu->state, shards->at[i], &memory);
        if (source_of(gpu, shards->at[i]) == source)
            r = sample_walk(sample_for_digest(&memory), queue_sample_rows, &sampling);
        sampling.sample += sample_size(sample_for_digest(&memory));
    }
    r = finish_copies(&sampling, r);
    if (pinned)
        cuda.cuMemHostUnregister(samples->at);
    return r;
}

int gpu_shard_read(const struct gpu_shards *gpu, uint32_t shard, const struct regions *stream,
                   uint64_t begin, uint64_t end, uint8_t *out, struct error *err) {
    uint32_t source = source_of(gpu, shard);
    struct sampling sampling = {gpu->sources.at[source].stream, out, err, begin};
    int r = cuda_enter(gpu->queues.at[source].context, err);
    if (r < 0)
        return r;
    r = finish_copies(&sampling, regions_walk(stream, begin, end, queue_sample_rows, &sampling));
    cuda_leave();
    return r;
}

int queue_change_samples(const struct gpu_shards *gpu, uint32_t source,
                         struct change_check *change_check, struct error *err) {
    const struct gpu_queue *queue = &gpu->queues.at[source];
    struct error unpinned;
    /* If pinning fails, the copies wait for the stream, but their result is the same. */
    pin_now(change_check->samples, queue->context, queue->device, &unpinned);
    int r = 0;
    for (uint32_t shard = 0; r == 0 && shard < gpu->state->held.count; shard++) {
        struct shard_memory memory;
        if (gpu->shards[shard].range == NO_INDEX || source_of(gpu, shard) != source)
            continue;
        state_shard_memory(gpu->state, shard, &memory);
        struct sampling sampling = {gpu->sources.at[source].stream,
                                    change_check->samples->data + change_check->starts.at[shard],
                                    err, 0};
        r = sample_walk(sample_for_changes(&memory), queue_sample_rows, &sampling);
    }
    return r;
}

int gpu_shards_sample(const struct gpu_shards *gpu, const vec_u32 *shards, struct buffer *samples,
                      struct error *err) {
    size_t size = 0;
    for (size_t i = 0; i < shards->count; i++) {
        struct shard_memory memory;
        state_shard_memory(gpu->state, shards->at[i], &memory);
        size += sample_size(sample_for_digest(&memory));
    }
    int r = buffer_extend(samples, size) ? 0 : error_memory(err);
    for (uint32_t source = 0; r == 0 && source < gpu->sources.count; source++) {
        if ((r = cuda_enter(gpu->queues.at[source].context, err)) < 0)
            break;
        r = sample_source(gpu, source, shards, samples, err);
        cuda_leave();
    }
    return r;
}
