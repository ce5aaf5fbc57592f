#include "client/lib/sample.h"

#include "common/state/layout.h"

enum {
    RUNS = 128,
    RUN_BYTES = 64, /* a cache line, and a multiple of every element size */
};

static uint64_t element_count(const struct shard_memory *memory) {
    return volume_of(memory->extent, memory->dims);
}

static bool is_small(const struct shard_memory *memory) {
    return element_count(memory) * memory->element_size <= SMALL_TENSOR;
}

size_t sample_size(const struct shard_memory *memory) {
    return is_small(memory) ? element_count(memory) * memory->element_size
                            : (size_t)RUNS * RUN_BYTES;
}

/* How many elements in turn lie end to end. */
static uint64_t dense_length(const struct shard_memory *memory) {
    uint64_t length = 1;
    for (unsigned d = memory->dims;
         d-- && (memory->extent[d] == 1 || (uint64_t)memory->strides[d] == length);)
        length *= memory->extent[d];
    return length;
}

bool sample_is_in_place(const struct shard_memory *memory) {
    return is_small(memory) && dense_length(memory) == element_count(memory);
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

int sample_walk(const struct shard_memory *memory, int (*visit)(void *, const struct rows *),
                void *context) {
    struct sampler sampler = {memory, visit, context, dense_length(memory), 0};
    uint64_t count = element_count(memory);
    if (is_small(memory))
        return visit_run(&sampler, 0, count);
    uint64_t run = RUN_BYTES / memory->element_size, step = (count - run) / (RUNS - 1);
    int r = 0;
    if (sampler.dense == count) {
        /* For a GPU, this is one copy. */
        r = visit(context, &(struct rows){.address = memory->address,
                                          .width = RUN_BYTES,
                                          .count = RUNS - 1,
                                          .address_pitch = (int64_t)(step * memory->element_size),
                                          .stream_pitch = RUN_BYTES});
        sampler.stream = (uint64_t)(RUNS - 1) * RUN_BYTES;
    }
    for (uint64_t i = 0; r >= 0 && sampler.dense != count && i < RUNS - 1; i++)
        r = visit_run(&sampler, i * step, run);
    return r < 0 ? r : visit_run(&sampler, count - run, run);
}
