/* Bringing the samples of GPU shards to the host, behind the trainer's work on its own streams. */
#include "client/lib/gpu/internal.h"
#include "client/lib/sample.h"
#include "client/lib/state_wire.h"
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
};

static int queue(void *context, const struct rows *rows) {
    const struct sampling *sampling = context;
    return gpu_queue_rows(rows, sampling->sample + rows->stream, true, sampling->stream,
                          sampling->err);
}

static uint32_t source_of(const struct gpu_shards *gpu, uint32_t shard) {
    return gpu->ranges.at[gpu->shards[shard].range].source;
}

/* The source's context is current. */
static int sample_source(const struct gpu_shards *gpu, uint32_t source, const vec_u32 *shards,
                         struct buffer *samples, struct error *err) {
    struct sampling sampling = {gpu->sources.at[source].stream, samples->at, err};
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
            r = sample_walk(sample_to_compare(&memory), queue, &sampling);
        sampling.sample += sample_size(sample_to_compare(&memory));
    }
    /* Also after a failure, since what is queued still writes to the buffer. */
    struct error ignored;
    int waited = CUDA_CALL(r < 0 ? &ignored : err, cuStreamSynchronize, sampling.stream);
    if (pinned)
        cuda.cuMemHostUnregister(samples->at);
    return r < 0 ? r : waited;
}

int queue_watched_samples(const struct gpu_shards *gpu, uint32_t source, struct watch *watch,
                          struct error *err) {
    const struct gpu_lane *lane = &gpu->lanes.at[source];
    struct error unpinned;
    /* Without the pin these copies wait for the stream, and are right all the same. */
    pin_now(watch->samples, lane->context, lane->device, &unpinned);
    int r = 0;
    for (uint32_t shard = 0; r == 0 && shard < gpu->state->held.count; shard++) {
        struct shard_memory memory;
        if (gpu->shards[shard].range == NO_INDEX || source_of(gpu, shard) != source)
            continue;
        state_shard_memory(gpu->state, shard, &memory);
        struct sampling sampling = {gpu->sources.at[source].stream,
                                    watch->samples->data + watch->starts.at[shard], err};
        r = sample_walk(sample_to_watch(&memory), queue, &sampling);
    }
    return r;
}

int gpu_shards_sample(const struct gpu_shards *gpu, const vec_u32 *shards, struct buffer *samples,
                      struct error *err) {
    size_t size = 0;
    for (size_t i = 0; i < shards->count; i++) {
        struct shard_memory memory;
        state_shard_memory(gpu->state, shards->at[i], &memory);
        size += sample_size(sample_to_compare(&memory));
    }
    int r = buffer_extend(samples, size) ? 0 : error_memory(err);
    for (uint32_t source = 0; r == 0 && source < gpu->sources.count; source++) {
        if ((r = cuda_enter(gpu->lanes.at[source].context, err)) < 0)
            break;
        r = sample_source(gpu, source, shards, samples, err);
        cuda_leave();
    }
    return r;
}
