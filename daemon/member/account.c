#include "daemon/member/account.h"

#include <inttypes.h>

#include "daemon/member/rooted.h"

/* Of its root, or by its folder's name; or -1. */
static int64_t step_of(const struct part *part) {
    const char *slash = part->kind ? strrchr(part->turn.store->path, '/') : NULL;
    return part->root ? part->root->step : slash ? step_of_name(slash + 1) : -1;
}

struct subject account_subject(const struct part *part, int64_t rank) {
    return (struct subject){part->job->name, step_of(part), rank};
}

/* A round whose every call was refused has no kind. */
static enum operation operation_of(const struct part *part) {
    return part->kind == &part_load     ? OP_LOAD
           : part->kind == &part_resume ? OP_RESUME
           : rooted_in_memory(part)     ? OP_SNAPSHOT
                                        : OP_SAVE;
}

void account_staged(const struct part *part) {
    struct tally *tally = &part->job->daemon->tally;
    if (part->skipped)
        return;
    histogram_add(&tally->stall[operation_of(part)], part->times.staged - part->times.called);
    tally_job_statistics(tally, part->job->name)->staged = step_of(part);
    bool streamed = false;
    for (size_t i = 0; i < part->stream_count; i++)
        streamed |= part->streams[i].lease->ring_size < part->streams[i].lease->wanted;
    tally->fallbacks[FALLBACK_STREAMED] += streamed;
}

static uint64_t bytes_of(const struct stream *stream) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < stream->files.file_count; i++)
        bytes += stream->files.rank_files->files.at[i].size;
    return bytes;
}

Pb__Phases account_phases(const struct part *part, size_t call) {
    const struct part_times *times = &part->times;
    /* A small save may be written before the last node has staged. */
    uint64_t staged = times->staged ? times->staged : times->ended;
    uint64_t written = MAX(times->written, staged);
    Pb__Phases phases = PB__PHASES__INIT;
    phases.bytes = part->skipped ? 0 : part->total_bytes;
    phases.rank_bytes = part->skipped ? 0 : bytes_of(&part->streams[call]);
    phases.plan_us = times->planned - part->calls.at[call]->called_us;
    phases.copy_us = staged - times->planned;
    phases.write_us = written - staged;
    phases.commit_us = times->ended - written;
    return phases;
}

static void note_transport(struct job *job, const struct call *call, const uint64_t *bytes) {
    buffer_free(&job->transport);
    buffer_free(&job->transport_reason);
    for (enum transport t = 0; t < TRANSPORTS; t++)
        if (bytes[t])
            buffer_print(&job->transport, "%s%s", job->transport.count ? "+" : "",
                         transport_name(t));
    struct span reason = call->gpu_refusal ? span_of(call->gpu_refusal->message)
                                           : from_binary(call->message->call->transport_reason);
    buffer_add(&job->transport_reason, reason.data, MIN(reason.size, sizeof(struct error)));
}

static void count_transports(const struct part *part) {
    for (size_t i = 0; i < part->calls.count; i++) {
        const struct call *call = part->calls.at[i];
        const Pb__Call *message = call->message->call;
        uint64_t bytes[TRANSPORTS] = {0};
        for (size_t t = 0; t < MIN(message->n_transport_bytes, TRANSPORTS); t++)
            bytes[call->gpu_refusal ? TRANSPORT_COPY : t] += message->transport_bytes[t];
        for (size_t t = 0; !part->skipped && t < TRANSPORTS; t++) {
            part->job->transport_bytes[t] += bytes[t];
            part->job->daemon->tally.gpu_bytes[t] += bytes[t];
        }
        /* Without the worker's answer, nothing has been chosen. */
        if (message->n_transport_bytes && (!message->gpu || call->gpu_decided))
            note_transport(part->job, call, bytes);
    }
}

static void count_failure(const struct part *part) {
    struct job *job = part->job;
    enum operation operation = operation_of(part);
    job->failures++;
    job->last_error = part->error;
    job->daemon->tally.failures[operation]++;
    job->daemon->unwritten |= operation == OP_SAVE && part->all_ready && job->daemon->stopping;
    log_about(LOG_ERR, account_subject(part, part->culprit), "call %" PRIu64 " failed: %s",
              part->sequence, part->error.message);
}

static void count_durable(const struct part *part) {
    struct job *job = part->job;
    struct job_statistics *job_statistics = tally_job_statistics(&job->daemon->tally, job->name);
    job->saves++;
    free(job->last_durable);
    job->last_durable = strdup(part->turn.store->path);
    job_statistics->durable = step_of(part);
    job_statistics->durable_ms = part->times.ended / 1000;
    job_statistics->saved_us = part->times.ended - part->times.called;
    job_statistics->saved_bytes = 0;
    for (size_t i = 0; i < part->stream_count; i++)
        job_statistics->saved_bytes += bytes_of(&part->streams[i]);
    histogram_add(&job->daemon->tally.durable, job_statistics->saved_us);
    log_about(LOG_INFO, account_subject(part, -1),
              "%s is durable, with %s from this node, after %s", part->turn.store->path,
              show_size(job_statistics->saved_bytes).text,
              show_duration(job_statistics->saved_us / 1000).text);
}

void account_close(const struct part *part) {
    struct tally *tally = &part->job->daemon->tally;
    if (part->failed) {
        count_failure(part);
        return;
    }
    count_transports(part);
    if (operation_of(part) == OP_SAVE) {
        count_durable(part);
    } else if (operation_of(part) == OP_LOAD) {
        part->job->loads++;
        histogram_add(&tally->load, part->times.ended - part->times.called);
    } else if (part->root && part->root->action == PB__ROOT_CALL__ACTION__SNAPSHOT) {
        tally->fallbacks[FALLBACK_SKIPPED] += part->skipped;
    }
}
