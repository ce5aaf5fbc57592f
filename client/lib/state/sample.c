#include "client/lib/state/sample.h"

#include "common/tensor/layout.h"

#define BYTES_PER_CHANGE_RUN (256 * KIB)

enum {
    DIGEST_RUNS = 128,
    MIN_CHANGE_RUNS = 4,
    MAX_CHANGE_RUNS = 16,
    MAX_SAMPLED_WHOLE = 1024, /* bytes */
    RUN_BYTES = 64,           /* a cache line, and a multiple of every element size */
};

static uint64_t element_count(const struct shard_memory *memory) {
    return volume_of(memory->extent, memory->dims);
}

struct sample sample_for_digest(const struct shard_memory *memory) {
    uint64_t count = element_count(memory), length = RUN_BYTES / memory->element_size;
    if (count * memory->element_size <= SMALL_TENSOR)
        return (struct sample){memory, 1, count, 0, 0};
    return (struct sample){memory, DIGEST_RUNS, length, (count - length) / (DIGEST_RUNS - 1),
                           count - length};
}

/* The runs are a little longer than necessary, so that all are evenly spaced and a GPU needs only
 * one copy. */
struct sample sample_for_changes(const struct shard_memory *memory) {
    uint64_t count = element_count(memory), bytes = count * memory->element_size;
    if (bytes <= MAX_SAMPLED_WHOLE)
        return (struct sample){memory, 1, count, 0, 0};
    uint64_t runs = MAX(MIN_CHANGE_RUNS, MIN(bytes / BYTES_PER_CHANGE_RUN, MAX_CHANGE_RUNS));
    uint64_t step = (count - RUN_BYTES / memory->element_size) / (runs - 1);
    return (struct sample){memory, runs, count - (runs - 1) * step, step, (runs - 1) * step};
}

size_t sample_size(struct sample sample) {
    return sample.runs * sample.run_length * sample.memory->element_size;
}

uint64_t sample_run_start(struct sample sample, uint64_t run) {
    return run + 1 == sample.runs ? sample.last_start : run * sample.step;
}

/* Returns how many consecutive elements are contiguous in memory. */
static uint64_t dense_length(const struct shard_memory *memory) {
    uint64_t length = 1;
    for (unsigned d = memory->dims;
         d-- && (memory->extent[d] == 1 || (uint64_t)memory->strides[d] == length);)
        length *= memory->extent[d];
    return length;
}

bool sample_is_in_place(struct sample sample) {
    return sample.runs == 1 && dense_length(sample.memory) == element_count(sample.memory);
}

static uint64_t address_of(const struct shard_memory *memory, uint64_t element) {
    uint64_t address = memory->address;
    for (unsigned d = memory->dims; d--; element /= memory->extent[d])
        address +=
            element % memory->extent[d] * (uint64_t)memory->strides[d] * memory->element_size;
    return address;
}

struct sampler {
    const struct shard_memory *memory;
    int (*visit)(void *, const struct rows *);
    void *context;
    uint64_t dense, stream;
};

static int visit_run(struct sampler *sampler, uint64_t first, uint64_t count) {
    int r = 0;
    for (uint64_t length; r >= 0 && count; first += length, count -= length) {
        length = MIN(count, sampler->dense - first % sampler->dense);
        struct rows rows = {.address = address_of(sampler->memory, first),
                            .stream = sampler->stream,
                            .width = length * sampler->memory->element_size,
                            .count = 1};
        sampler->stream += rows.width;
        r = sampler->visit(sampler->context, &rows);
    }
    return r;
}

int sample_walk(struct sample sample, int (*visit)(void *, const struct rows *), void *context) {
    const struct shard_memory *memory = sample.memory;
    struct sampler sampler = {memory, visit, context, dense_length(memory), 0};
    uint64_t run = 0, width = sample.run_length * memory->element_size;
    int r = 0;
    if (sampler.dense == element_count(memory)) {
        /* The evenly spaced runs are one visit, and so one copy on a GPU. */
        run = sample.runs - (sample.last_start != (sample.runs - 1) * sample.step);
        r = visit(context,
                  &(struct rows){.address = memory->address,
                                 .width = width,
                                 .count = run,
                                 .address_pitch = (int64_t)(sample.step * memory->element_size),
                                 .stream_pitch = width});
        sampler.stream = run * width;
    }
    for (; r >= 0 && run < sample.runs; run++)
        r = visit_run(&sampler, sample_run_start(sample, run), sample.run_length);
    return r;
}

int gather_rows(void *out, const struct rows *rows) {
    for (uint64_t i = 0; i < rows->count; i++)
        memcpy((uint8_t *)out + rows->stream + i * rows->stream_pitch,
               (const void *)(uintptr_t)(rows->address + i * (uint64_t)rows->address_pitch),
               rows->width);
    return 0;
}

void sample_gather(struct sample sample, uint8_t *out) {
    sample_walk(sample, gather_rows, out);
}
