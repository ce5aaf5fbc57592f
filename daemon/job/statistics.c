#include "daemon/job/statistics.h"

#include <inttypes.h>

#include "daemon/job/save.h"

struct subject round_subject(const struct round *round, int64_t rank) {
    return (struct subject){round->job->member.job.name, round->core.step, rank};
}

/* A round whose every call was refused has no kind. */
static enum operation operation_of(const struct round *round) {
    return round->core.kind == KIND_LOAD          ? OP_LOAD
           : round->core.kind == KIND_RESUME      ? OP_RESUME
           : member_round_in_memory(&round->core) ? OP_SNAPSHOT
                                                  : OP_SAVE;
}

void statistics_count_staged(const struct round *round) {
    struct metrics *metrics = &round->job->node->metrics;
    if (round->streams.skipped)
        return;
    histogram_add(&metrics->stall[operation_of(round)], round->times.staged - round->times.called);
    metrics_job_statistics(metrics, round->job->member.job.name)->staged = round->core.step;
    bool streamed = false;
    for (size_t i = 0; i < round->streams.count; i++)
        streamed |=
            round->streams.at[i].allocation->ring_size < round->streams.at[i].allocation->wanted;
    metrics->fallbacks[FALLBACK_STREAMED] += streamed;
}

static uint64_t bytes_of(const struct stream *stream) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < stream->files.file_count; i++)
        bytes += stream->files.rank_files->files.at[i].size;
    return bytes;
}

Pb__Phases statistics_phases(const struct round *round, size_t call) {
    const struct round_times *times = &round->times;
    /* A small save may be written before the last node has staged. */
    uint64_t staged = times->staged ? times->staged : times->ended;
    uint64_t written = MAX(times->written, staged);
    Pb__Phases phases = PB__PHASES__INIT;
    phases.bytes = round->save->skipped ? 0 : round->save->total_bytes;
    phases.rank_bytes = round->save->skipped ? 0 : bytes_of(&round->streams.at[call]);
    phases.plan_us = times->planned - round->calls.at[call]->called_us;
    phases.copy_us = staged - times->planned;
    phases.write_us = written - staged;
    phases.commit_us = times->ended - written;
    return phases;
}

static void note_transport(struct job *job, const struct call *call, const uint64_t *bytes) {
    buffer_free(&job->counters.transport);
    buffer_free(&job->counters.transport_reason);
    for (enum transport t = 0; t < TRANSPORTS; t++)
        if (bytes[t])
            buffer_print(&job->counters.transport, "%s%s", job->counters.transport.count ? "+" : "",
                         transport_name(t));
    struct span reason = call->gpu_refusal ? span_of(call->gpu_refusal->message)
                                           : from_binary(call->body->transport_reason);
    buffer_add(&job->counters.transport_reason, reason.data,
               MIN(reason.size, sizeof(struct error)));
}

static bool is_skipped(const struct round *round) {
    return round->core.kind == KIND_SAVE && round->save->skipped;
}

static void count_transports(const struct round *round) {
    for (size_t i = 0; i < round->calls.count; i++) {
        const struct call *call = round->calls.at[i];
        const Pb__Call *message = call->body;
        uint64_t bytes[TRANSPORTS] = {0};
        for (size_t t = 0; t < MIN(message->n_transport_bytes, TRANSPORTS); t++)
            bytes[call->gpu_refusal ? TRANSPORT_COPY : t] += message->transport_bytes[t];
        for (size_t t = 0; !is_skipped(round) && t < TRANSPORTS; t++) {
            round->job->counters.transport_bytes[t] += bytes[t];
            round->job->node->metrics.gpu_bytes[t] += bytes[t];
        }
        /* Without the worker's answer, nothing has been chosen. */
        if (message->n_transport_bytes && (!message->gpu || call->gpu_choice == GPU_DECIDED))
            note_transport(round->job, call, bytes);
    }
}

static void count_failure(const struct round *round) {
    struct job *job = round->job;
    enum operation operation = operation_of(round);
    job->counters.failures++;
    job->counters.last_error = round->core.error;
    job->node->metrics.failures[operation]++;
    job->node->lost_a_step |=
        operation == OP_SAVE && round->core.state.all_ready && job->node->stopping;
    log_about(LOG_ERR, round_subject(round, round->core.culprit), "call %" PRIu64 " failed: %s",
              round->core.sequence, round->core.error.message);
}

static void count_durable(const struct round *round) {
    struct job *job = round->job;
    struct job_statistics *job_statistics =
        metrics_job_statistics(&job->node->metrics, job->member.job.name);
    job->counters.saves++;
    free(job->counters.last_durable);
    job->counters.last_durable = strdup(round->folder.store->path);
    job_statistics->durable = round->core.step;
    job_statistics->durable_ms = round->times.ended / 1000;
    job_statistics->saved_us = round->times.ended - round->times.called;
    job_statistics->saved_bytes = 0;
    for (size_t i = 0; i < round->streams.count; i++)
        job_statistics->saved_bytes += bytes_of(&round->streams.at[i]);
    histogram_add(&job->node->metrics.durable, job_statistics->saved_us);
    log_about(LOG_INFO, round_subject(round, -1), "%s is durable, with %s from this node, after %s",
              round->folder.store->path, show_size(job_statistics->saved_bytes).text,
              show_duration(job_statistics->saved_us / 1000).text);
}

void statistics_count_outcome(const struct round *round) {
    struct metrics *metrics = &round->job->node->metrics;
    if (round_has_failed(round)) {
        count_failure(round);
        return;
    }
    count_transports(round);
    if (operation_of(round) == OP_SAVE) {
        count_durable(round);
    } else if (operation_of(round) == OP_LOAD) {
        round->job->counters.loads++;
        histogram_add(&metrics->load, round->times.ended - round->times.called);
    } else if (round->core.root && round->core.root->action == PB__ROOT_CALL__ACTION__SNAPSHOT) {
        metrics->fallbacks[FALLBACK_SKIPPED] += round->save->skipped;
    }
}
