/* A request once it has been sent: its end, and the functions of dcp.h that await and free it. */
#include <stdio.h>

#include "client/lib/client.h"
#include "client/lib/gpu/shards.h"
#include "client/lib/library.h"
#include "client/lib/rejoin.h"
#include "client/lib/state_wire.h"
#include "client/lib/transfer.h"
#include "common/base/machine.h"
#include "common/base/message.h"

void request_warn(dcp_request *request, const char *warning) {
    if (!request->client->keeps_notices)
        fprintf(stderr, "dcpd: warning: %s\n", warning);
    else if (request->owned)
        buffer_add(&request->notices, warning, strlen(warning) + 1);
}

void request_confirm(dcp_request *request, const char *changed) {
    Pb__Confirmation confirmation = PB__CONFIRMATION__INIT;
    struct error err;
    if (changed && watch_fail(changed, &err))
        client_give_up(request->client, request->id, &err);
    else
        client_tell(request->client,
                    TO_DAEMON(request->id, CONFIRMATION, confirmation, &confirmation), -1);
}

void dcp_request_confirm(dcp_request *request, const char *changed) {
    if (request->client->forked)
        return;
    pthread_mutex_lock(&request->client->mutex);
    if (request->caller_confirms && request->copied && !request->done) {
        request->caller_confirms = false;
        request_confirm(request, changed);
    }
    pthread_mutex_unlock(&request->client->mutex);
}

void request_release(dcp_request *request) {
    repeat_drop(&request->repeat);
    transfer_stop(request);
    gpu_shards_free(request->gpu);
    request->gpu = NULL;
    if (request->state)
        state_give_back(request->state);
    request->state = NULL;
}

static void add_text(struct buffer *texts, ProtobufCBinaryData more) {
    if (more.len)
        buffer_add(texts, more.data, more.len);
}

static void take_save_result(dcp_request *request, const Pb__SaveResult *result) {
    add_text(&request->names, result->differing);
    add_text(&request->warnings, result->warnings);
    const Pb__Phases *phases = result->phases;
    if (phases)
        request->report = (struct dcp_report){sizeof request->report,
                                              phases->bytes,
                                              phases->rank_bytes,
                                              (double)phases->plan_us / 1e6,
                                              (double)phases->copy_us / 1e6,
                                              (double)phases->write_us / 1e6,
                                              (double)phases->commit_us / 1e6};
}

static void take_notes(dcp_request *request, const Pb__Outcome *outcome) {
    if (outcome->result_case == PB__OUTCOME__RESULT_SAVE)
        take_save_result(request, outcome->save);
    else if (outcome->result_case == PB__OUTCOME__RESULT_LOAD)
        add_text(&request->names, outcome->load->unused);
    else if (outcome->result_case == PB__OUTCOME__RESULT_LISTING)
        add_text(&request->names, outcome->listing->names);
    else if (outcome->result_case == PB__OUTCOME__RESULT_DURABLE)
        request->step = outcome->durable->step;
}

static void conclude(dcp_request *request, const Pb__Outcome *outcome,
                     const struct error *failure) {
    dcp_client *client = request->client;
    transfer_stop(request);
    if (!outcome) {
        repeat_drop(&request->repeat);
        gpu_shards_recall(request->gpu);
        request->error = *failure;
    } else if (outcome_failure(outcome))
        error_from_message(outcome->failure, &request->error);
    else if (request->state && request->kind == REQUEST_LOAD)
        state_take_loaded(request->state, outcome, &request->error);
    else if (request->state && request->kind == REQUEST_QUERY)
        state_take_described(request->state, outcome, &request->error);
    request->interrupted |= outcome && outcome->interrupted;
    request->skipped =
        request->interrupted
            ? request->expendable
            : outcome && outcome->result_case == PB__OUTCOME__RESULT_SAVE && outcome->save->skipped;
    if (request->skipped)
        request->error.code = 0;
    request_release(request);
    resume_note(&client->root.resume, request, outcome);
    if (outcome && request->owned)
        take_notes(request, outcome);
    if (request_is_call(request))
        client->next_sequence =
            MAX(client->next_sequence, (outcome ? outcome->sequence : request->sequence) + 1);
    /* The daemon may not have kept the layout of a call that failed. */
    if (request->error.code || request->interrupted)
        memset(client->sent_layouts, 0, sizeof client->sent_layouts);
    request->done = true;
    TAILQ_REMOVE(&client->requests, request, link);
    pthread_cond_broadcast(&client->changed);
}

void request_finish(dcp_request *request, const Pb__Outcome *outcome, const struct error *failure) {
    dcp_client *client = request->client;
    conclude(request, outcome, failure);
    if (request->owned)
        return;
    if (request->staged && !client->unheard.code)
        client->unheard = request->error;
    free(request);
}

static bool has_reached(const dcp_request *request, enum dcp_milestone milestone) {
    return request->done || (milestone != DCP_DONE && request->staged) ||
           (milestone == DCP_COPIED && request->copied);
}

int dcp_wait(dcp_request *request, enum dcp_milestone milestone, int64_t timeout_ms) {
    dcp_client *client = request->client;
    int r = client_check(client, last_error());
    if (r < 0)
        return r;
    uint64_t deadline = timeout_ms < 0 ? UINT64_MAX : now_ms() + (uint64_t)timeout_ms;
    pthread_mutex_lock(&client->mutex);
    while (!has_reached(request, milestone) && now_ms() < deadline)
        condition_wait_until(&client->changed, &client->mutex, deadline);
    if (!has_reached(request, milestone))
        r = DCP_PENDING;
    else if (milestone == DCP_DONE || !request->staged)
        r = request->error.code;
    if (r < 0)
        *last_error() = request->error;
    pthread_mutex_unlock(&client->mutex);
    return r;
}

void dcp_request_progress(dcp_request *request, uint64_t *done, uint64_t *total) {
    pthread_mutex_lock(&request->client->mutex);
    *done = request->written;
    *total = request->to_write;
    pthread_mutex_unlock(&request->client->mutex);
}

static size_t lend(dcp_request *request, const struct buffer *texts, const char **out) {
    pthread_mutex_lock(&request->client->mutex);
    size_t size = texts->count;
    *out = buffer_text(texts);
    pthread_mutex_unlock(&request->client->mutex);
    return size;
}

size_t dcp_request_names(dcp_request *request, const char **names) {
    return lend(request, &request->names, names);
}

size_t dcp_request_warnings(dcp_request *request, const char **warnings) {
    return lend(request, &request->warnings, warnings);
}

size_t dcp_request_notices(dcp_request *request, const char **notices) {
    return lend(request, &request->notices, notices);
}

int dcp_request_report(dcp_request *request, struct dcp_report *report) {
    pthread_mutex_lock(&request->client->mutex);
    struct dcp_report own = request->report;
    pthread_mutex_unlock(&request->client->mutex);
    if (report->size < sizeof *report)
        return error_set(last_error(), -EINVAL, "set the report's size to that of its struct");
    if (!own.size)
        return error_set(last_error(), -ENODATA,
                         "only a save that has succeeded has a report, and from dcpd 0.3 on");
    *report = own;
    return 0;
}

int64_t dcp_request_step(dcp_request *request) {
    pthread_mutex_lock(&request->client->mutex);
    int64_t step = request->step;
    pthread_mutex_unlock(&request->client->mutex);
    return step;
}

int dcp_request_skipped(dcp_request *request) {
    pthread_mutex_lock(&request->client->mutex);
    bool skipped = request->skipped;
    pthread_mutex_unlock(&request->client->mutex);
    return skipped;
}

void dcp_request_free(dcp_request *request) {
    if (!request || request->client->forked)
        return;
    dcp_client *client = request->client;
    pthread_mutex_lock(&client->mutex);
    struct error cause;
    error_format(&cause, -ECANCELED, 0, "the call was interrupted");
    /* No daemon has one that is waiting to be sent again. */
    if (!has_reached(request, DCP_STAGED) && (client->broken.code || request->repeat.awaited)) {
        conclude(request, NULL, &cause);
    } else if (!has_reached(request, DCP_STAGED)) {
        repeat_drop(&request->repeat);
        transfer_stop(request);
        request->cancelled = true;
        client_give_up(client, request->id, &cause);
        /* Freeing GPU memory that the worker still has open is undefined. */
        while (gpu_shards_message(request->gpu) && !has_reached(request, DCP_STAGED))
            pthread_cond_wait(&client->changed, &client->mutex);
        request_release(request);
    }
    request->owned = false;
    buffer_free(&request->names);
    buffer_free(&request->warnings);
    buffer_free(&request->notices);
    if (request->done)
        free(request);
    pthread_mutex_unlock(&client->mutex);
    client_unref(client);
}
