#include "daemon/server/metrics_text.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/machine.h"
#include "common/store/file_system.h"
#include "common/store/s3/request.h"
#include "daemon/snapshot/cache.h"

static const char *const operations[OPERATIONS] = {"save", "snapshot", "load", "resume", "flush"};

static const char *const fallbacks[FALLBACKS] = {"gpu_copy", "no_nccl", "streamed", "waited",
                                                 "skipped_snapshot"};

/* The family that is being written. */
struct page {
    struct buffer *out;
    const char *name, *label;
};

static void family(struct page *page, const char *name, const char *type, const char *label,
                   const char *help) {
    page->name = name;
    page->label = label;
    buffer_print(page->out, "# HELP dcpd_%s %s\n# TYPE dcpd_%s %s\n", name, help, name, type);
}

/* Texts have been through show_text(), and so have no line break. */
static void start_line(const struct page *page, const char *suffix, const char *text,
                       const char *bound) {
    buffer_print(page->out, "dcpd_%s%s%s", page->name, suffix, text || bound ? "{" : "");
    if (text) {
        buffer_print(page->out, "%s=\"", page->label);
        for (const char *at = text; *at; at++)
            buffer_print(page->out, *at == '"' || *at == '\\' ? "\\%c" : "%c", *at);
        buffer_print(page->out, bound ? "\"," : "\"");
    }
    if (bound)
        buffer_print(page->out, "le=\"%s\"", bound);
    buffer_print(page->out, text || bound ? "} " : " ");
}

static void count(const struct page *page, const char *text, uint64_t number) {
    start_line(page, "", text, NULL);
    buffer_print(page->out, "%" PRIu64 "\n", number);
}

static void histogram(const struct page *page, const char *text, const struct histogram *counts) {
    for (size_t i = 0; i <= BUCKETS; i++) {
        char bound[32] = "+Inf";
        if (i < BUCKETS)
            snprintf(bound, sizeof bound, "%g", (double)bucket_bounds[i] / 1e6);
        start_line(page, "_bucket", text, bound);
        buffer_print(page->out, "%" PRIu64 "\n", i < BUCKETS ? counts->within[i] : counts->count);
    }
    start_line(page, "_sum", text, NULL);
    buffer_print(page->out, "%.6f\n", (double)counts->sum_us / 1e6);
    start_line(page, "_count", text, NULL);
    buffer_print(page->out, "%" PRIu64 "\n", counts->count);
}

static void write_times(struct page *page, const struct metrics *metrics) {
    family(page, "stall_seconds", "histogram", "operation",
           "From this node's first call until the save is staged.");
    for (enum operation operation = 0; operation <= OP_SNAPSHOT; operation++)
        histogram(page, operations[operation], &metrics->stall[operation]);
    family(page, "time_to_durable_seconds", "histogram", NULL,
           "From this node's first call until the checkpoint is committed.");
    histogram(page, NULL, &metrics->durable);
    family(page, "load_seconds", "histogram", NULL,
           "From this node's first call until every rank has loaded.");
    histogram(page, NULL, &metrics->load);
}

static void write_counters(struct page *page, const struct metrics *metrics) {
    family(page, "storage_bytes_total", "counter", "direction", "Bytes to and from storage.");
    count(page, "written", metrics->bytes_written);
    count(page, "read", metrics->bytes_read);
    family(page, "peer_bytes_total", "counter", "purpose", "Bytes had from other nodes.");
    count(page, "replica", metrics->bytes_replicated);
    count(page, "relay", metrics->bytes_relayed);
    family(page, "gpu_bytes_total", "counter", "transport", "Bytes of GPU shards copied.");
    for (enum transport transport = 0; transport < TRANSPORTS; transport++)
        count(page, transport_name(transport), metrics->gpu_bytes[transport]);
    family(page, "failures_total", "counter", "operation", "Calls and flushes that have failed.");
    for (enum operation operation = 0; operation < OPERATIONS; operation++)
        count(page, operations[operation], metrics->failures[operation]);
    family(page, "fallbacks_total", "counter", "kind", "Times that a slower way was taken.");
    for (enum fallback kind = 0; kind < FALLBACKS; kind++)
        count(page, fallbacks[kind], metrics->fallbacks[kind]);
    count(page, "buffered_io", file_system_direct_refusals());
    family(page, "s3_requests_total", "counter", "kind",
           "Requests to S3: all, and the retries among them.");
    count(page, "all", s3_request_count());
    count(page, "retry", s3_retry_count());
}

/* Whether a job of this name has a rank here, a save in flight, or a snapshot that storage
 * lacks. */
static bool is_current(const struct jobs *jobs, const char *name) {
    const struct job *job;
    TAILQ_FOREACH(job, &jobs->all, in_jobs)
        if (strcmp(job->member.job.name, name) == 0 &&
            (!TAILQ_EMPTY(&job->trainers) || member_open_rounds(&job->member)))
            return true;
    const struct snapshot_cache *cache;
    TAILQ_FOREACH(cache, &jobs->caches->all, link)
        if (strcmp(cache->owner.name, name) == 0 && cache_policy_has_unflushed(&cache->policy))
            return true;
    return false;
}

/* The label is `training_job`, since Prometheus uses `job` itself. */
static void write_job_statistics(struct page *page, const struct jobs *jobs) {
    static const char *const gauges[][2] = {
        {"staged_step", "The newest step that was staged."},
        {"replicated_step", "The newest step that was replicated."},
        {"durable_step", "The newest step that is on storage."},
        {"last_durable_age_seconds", "Since the last commit, or else since the job began."},
    };
    for (size_t gauge = 0; gauge < COUNT_OF(gauges); gauge++) {
        family(page, gauges[gauge][0], "gauge", "training_job", gauges[gauge][1]);
        for (size_t i = 0; i < jobs->node->metrics.job_statistics.count; i++) {
            const struct job_statistics *job_statistics = &jobs->node->metrics.job_statistics.at[i];
            int64_t numbers[] = {job_statistics->staged, job_statistics->replicated,
                                 job_statistics->durable,
                                 (int64_t)(now_ms() - job_statistics->durable_ms) / 1000};
            if (numbers[gauge] >= 0 && is_current(jobs, job_statistics->name))
                count(page, job_statistics->name, (uint64_t)numbers[gauge]);
        }
    }
}

void metrics_text_write(struct jobs *jobs, struct buffer *out) {
    struct page page = {.out = out};
    family(&page, "build_info", "gauge", "version", "The release that is running.");
    count(&page, DCPD_VERSION, 1);
    family(&page, "memory_limit_bytes", "gauge", NULL, "The most memory for staging buffers.");
    count(&page, NULL, jobs->staging_pool->budget);
    family(&page, "memory_held_bytes", "gauge", NULL, "Memory in staging buffers.");
    count(&page, NULL, jobs->staging_pool->held);
    family(&page, "memory_busy_bytes", "gauge", NULL, "Memory in staging buffers that are in use.");
    count(&page, NULL, jobs->staging_pool->busy);
    write_times(&page, &jobs->node->metrics);
    write_counters(&page, &jobs->node->metrics);
    write_job_statistics(&page, jobs);
}
