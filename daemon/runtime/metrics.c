#include "daemon/runtime/metrics.h"

#include "common/base/machine.h"

enum {
    SAMPLE_MS = 2500,
    JOB_STATISTICS_MS = 600000, /* how long they wait for a job's restart */
};

const uint64_t bucket_bounds[BUCKETS] = {1000,     5000,     25000,     100000,    250000,
                                         500000,   1000000,  2500000,   5000000,   10000000,
                                         30000000, 60000000, 120000000, 300000000, 600000000};

void histogram_add(struct histogram *histogram, uint64_t us) {
    for (size_t i = 0; i < BUCKETS; i++)
        histogram->within[i] += us <= bucket_bounds[i];
    histogram->count++;
    histogram->sum_us += us;
}

struct job_statistics *metrics_job_statistics(struct metrics *metrics, const char *job) {
    uint64_t now = now_ms();
    for (size_t i = 0; i < metrics->job_statistics.count; i++) {
        if (strcmp(metrics->job_statistics.at[i].name, job) == 0) {
            metrics->job_statistics.at[i].seen_ms = now;
            return &metrics->job_statistics.at[i];
        }
    }
    struct job_statistics job_statistics = {strdup(job), -1, -1, -1, now, now, 0, 0};
    if (job_statistics.name && vec_push(&metrics->job_statistics, job_statistics))
        return vec_last(&metrics->job_statistics);
    free(job_statistics.name);
    job_statistics.name = NULL;
    metrics->spare = job_statistics;
    return &metrics->spare;
}

void metrics_flushed(struct metrics *metrics, const char *job, int64_t step) {
    struct job_statistics *job_statistics = metrics_job_statistics(metrics, job);
    if (step <= job_statistics->durable)
        return;
    job_statistics->durable = step;
    job_statistics->durable_ms = now_ms();
}

void metrics_tick(struct metrics *metrics, uint64_t now) {
    uint64_t age = now - metrics->samples[1].ms;
    struct sample fresh = {now, metrics->bytes_written, metrics->bytes_read};
    if (age >= SAMPLE_MS) {
        /* An idle daemon has no ticks. */
        metrics->samples[0] = age > 2 * (uint64_t)SAMPLE_MS ? fresh : metrics->samples[1];
        metrics->samples[1] = fresh;
    }
    for (size_t i = metrics->job_statistics.count; i--;) {
        if (now > metrics->job_statistics.at[i].seen_ms + JOB_STATISTICS_MS) {
            free(metrics->job_statistics.at[i].name);
            metrics->job_statistics.at[i] =
                metrics->job_statistics.at[--metrics->job_statistics.count];
        }
    }
}

struct sample metrics_rates(const struct metrics *metrics, uint64_t now) {
    const struct sample *since = metrics->samples;
    uint64_t ms = MAX(now - since->ms, 1000);
    return (struct sample){ms, (metrics->bytes_written - since->written) * 1000 / ms,
                           (metrics->bytes_read - since->read) * 1000 / ms};
}

void metrics_free(struct metrics *metrics) {
    while (metrics->job_statistics.count)
        free(metrics->job_statistics.at[--metrics->job_statistics.count].name);
    vec_free(&metrics->job_statistics);
}
