#include "daemon/metrics/tally.h"

#include "common/base/machine.h"

enum {
    SAMPLE_MS = 2500,
    JOB_STATISTICS_MS = 600000, /* that a job may take to start again */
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

struct job_statistics *tally_job_statistics(struct tally *tally, const char *job) {
    uint64_t now = now_ms();
    for (size_t i = 0; i < tally->job_statistics.count; i++) {
        if (strcmp(tally->job_statistics.at[i].name, job) == 0) {
            tally->job_statistics.at[i].seen_ms = now;
            return &tally->job_statistics.at[i];
        }
    }
    struct job_statistics job_statistics = {strdup(job), -1, -1, -1, now, now, 0, 0};
    if (job_statistics.name && vec_push(&tally->job_statistics, job_statistics))
        return vec_last(&tally->job_statistics);
    free(job_statistics.name);
    job_statistics.name = NULL;
    tally->spare = job_statistics;
    return &tally->spare;
}

void tally_flushed(struct tally *tally, const char *job, int64_t step) {
    struct job_statistics *job_statistics = tally_job_statistics(tally, job);
    if (step <= job_statistics->durable)
        return;
    job_statistics->durable = step;
    job_statistics->durable_ms = now_ms();
}

void tally_tick(struct tally *tally, uint64_t now) {
    uint64_t age = now - tally->samples[1].ms;
    struct sample fresh = {now, tally->bytes_written, tally->bytes_read};
    if (age >= SAMPLE_MS) {
        /* An idle daemon has no ticks. */
        tally->samples[0] = age > 2 * (uint64_t)SAMPLE_MS ? fresh : tally->samples[1];
        tally->samples[1] = fresh;
    }
    for (size_t i = tally->job_statistics.count; i--;) {
        if (now > tally->job_statistics.at[i].seen_ms + JOB_STATISTICS_MS) {
            free(tally->job_statistics.at[i].name);
            tally->job_statistics.at[i] = tally->job_statistics.at[--tally->job_statistics.count];
        }
    }
}

struct sample tally_rates(const struct tally *tally, uint64_t now) {
    const struct sample *since = tally->samples;
    uint64_t ms = MAX(now - since->ms, 1000);
    return (struct sample){ms, (tally->bytes_written - since->written) * 1000 / ms,
                           (tally->bytes_read - since->read) * 1000 / ms};
}

void tally_free(struct tally *tally) {
    while (tally->job_statistics.count)
        free(tally->job_statistics.at[--tally->job_statistics.count].name);
    vec_free(&tally->job_statistics);
}
