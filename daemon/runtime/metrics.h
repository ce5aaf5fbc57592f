/* What the daemon has counted since it started, for its status and its metrics. */
#pragma once

#include "common/base/vec.h"
#include "common/cuda/transport.h"

enum {
    BUCKETS = 15
};

/* The upper bounds, in microseconds. */
extern const uint64_t bucket_bounds[BUCKETS];

struct histogram {
    uint64_t within[BUCKETS], count, sum_us;
};

enum operation {
    OP_SAVE,
    OP_SNAPSHOT,
    OP_LOAD,
    OP_RESUME,
    OP_FLUSH,
    OPERATIONS,
};

enum fallback {
    FALLBACK_GPU_COPY, /* a rank has copied its GPU shards itself */
    FALLBACK_NO_NCCL,
    FALLBACK_STREAMED,
    FALLBACK_WAITED,
    FALLBACK_SKIPPED,
    FALLBACKS,
};

/* The statistics of all jobs with one name, so that they continue through restarts and rejoins. A
 * step of -1 means none. */
struct job_statistics {
    char *name;
    int64_t staged, replicated, durable;
    uint64_t durable_ms; /* or, before any commit, when the name was first seen */
    uint64_t seen_ms;
    uint64_t saved_bytes, saved_us; /* of the last checkpoint, on this node */
};

struct sample {
    uint64_t ms, written, read;
};

/* A zeroed struct is ready for use. */
struct metrics {
    uint64_t bytes_written, bytes_read, bytes_relayed, bytes_replicated, gpu_bytes[TRANSPORTS];
    uint64_t failures[OPERATIONS], fallbacks[FALLBACKS];
    struct histogram stall[OP_SNAPSHOT + 1], durable, load;
    VEC(struct job_statistics) job_statistics;
    struct job_statistics spare; /* stands in if memory runs out */
    struct sample samples[2];    /* the older first */
};

void histogram_add(struct histogram *histogram, uint64_t us);

/* Finds or adds the job's statistics, and notes that they are in use. The pointer is valid until
 * the next call. */
struct job_statistics *metrics_job_statistics(struct metrics *metrics, const char *job);

/* Keeps a name from being forgotten. */
static inline void metrics_note_use(struct metrics *metrics, const char *job) {
    metrics_job_statistics(metrics, job);
}

/* Notes that a step is durable. Repeating the call does no harm. */
void metrics_flushed(struct metrics *metrics, const char *job, int64_t step);

/* Takes a sample when one is due, and forgets the names that have long been out of use. */
void metrics_tick(struct metrics *metrics, uint64_t now);

/* Bytes a second, over the last few seconds. */
struct sample metrics_rates(const struct metrics *metrics, uint64_t now);

void metrics_free(struct metrics *metrics);
