#include "client/lib/request.h"

#include <stdio.h>

#include "client/lib/gpu/fd_channel.h"
#include "client/lib/state/wire.h"
#include "common/base/machine.h"
#include "common/base/message.h"

/* A call's sequence, and whether its state is free, depend on how the previous call ended. */
static bool may_send(const dcp_client *client) {
    size_t count = 0;
    const dcp_request *request;
    TAILQ_FOREACH(request, &client->requests, link)
        if (++count == REQUESTS_MAX || (request_is_call(request) && !request->staged))
            return false;
    return true;
}

void requests_wait_for_turn(dcp_client *client) {
    pthread_mutex_lock(&client->mutex);
    while (!may_send(client))
        pthread_cond_wait(&client->changed, &client->mutex);
    pthread_mutex_unlock(&client->mutex);
}

void requests_wait_for_all(dcp_client *client) {
    pthread_mutex_lock(&client->mutex);
    while (!TAILQ_EMPTY(&client->requests))
        pthread_cond_wait(&client->changed, &client->mutex);
    pthread_mutex_unlock(&client->mutex);
}

int request_send(dcp_request *request, Pb__ToDaemon *message, const int *descriptors, size_t count,
                 struct error *err) {
    dcp_client *client = request->client;
    Pb__Call *call = message->body_case == PB__TO_DAEMON__BODY_CALL ? message->call : NULL;
    struct hash *sent =
        call && request->state ? &client->sent_layouts[request->kind == REQUEST_LOAD] : NULL;
    struct buffer frame = {0};
    pthread_mutex_lock(&client->mutex);
    message->request = request->id = ++client->next_id;
    if (call)
        call->sequence = request->sequence = client->next_sequence;
    if (sent && hash_equal(*sent, request->state->hash))
        call->layout.len = 0;
    int r = frame_pack(message, &frame, err);
    if (r == 0) {
        if (sent)
            *sent = request->state->hash;
        TAILQ_INSERT_TAIL(&client->requests, request, link);
        sender_send_frame(&client->sender, buffer_span(&frame), descriptors, count);
        /* The closing of a root without snapshots has nothing to tell a restarted daemon, so it is
         * not kept. */
        if (call || !request->skippable)
            resend_keep(&request->resend, &frame, descriptors, count);
    }
    if (message->body_case == PB__TO_DAEMON__BODY_ROOT)
        open_root_clear(&client->root);
    pthread_mutex_unlock(&client->mutex);
    buffer_free(&frame);
    return r;
}

void request_warn(dcp_request *request, const char *warning) {
    if (!request->client->keeps_notices)
        fprintf(stderr, "dcpd: warning: %s\n", warning);
    else if (request->owned)
        buffer_add(&request->notices, warning, strlen(warning) + 1);
}

void request_confirm(dcp_request *request, const char *changed) {
    Pb__Confirmation confirmation = PB__CONFIRMATION__INIT;
    struct error err;
    if (changed && change_check_error(changed, &err))
        sender_fail_request(&request->client->sender, request->id, &err);
    else
        sender_send(&request->client->sender,
                    TO_DAEMON(request->id, CONFIRMATION, confirmation, &confirmation), -1);
}

void dcp_request_confirm(dcp_request *request, const char *changed) {
    if (request->client->fork_state.in_child)
        return;
    pthread_mutex_lock(&request->client->mutex);
    if (request->caller_confirms && request->copied && !request->done) {
        request->caller_confirms = false;
        request_confirm(request, changed);
    }
    pthread_mutex_unlock(&request->client->mutex);
}

void request_release(dcp_request *request) {
    resend_drop(&request->resend);
    transfer_stop(&request->transfer);
    gpu_shards_free(request->gpu);
    request->gpu = NULL;
    if (request->state)
        state_release(request->state);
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

static void take_result(dcp_request *request, const Pb__Outcome *outcome) {
    if (outcome->result_case == PB__OUTCOME__RESULT_SAVE)
        take_save_result(request, outcome->save);
    else if (outcome->result_case == PB__OUTCOME__RESULT_LOAD)
        add_text(&request->names, outcome->load->unused);
    else if (outcome->result_case == PB__OUTCOME__RESULT_LISTING)
        add_text(&request->names, outcome->listing->names);
    else if (outcome->result_case == PB__OUTCOME__RESULT_DURABLE)
        request->step = outcome->durable->step;
}

static void complete(dcp_request *request, const Pb__Outcome *outcome,
                     const struct error *failure) {
    dcp_client *client = request->client;
    transfer_stop(&request->transfer);
    if (!outcome) {
        resend_drop(&request->resend);
        fd_channel_revoke(request->gpu);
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
            ? request->skippable
            : outcome && outcome->result_case == PB__OUTCOME__RESULT_SAVE && outcome->save->skipped;
    if (request->skipped)
        request->error.code = 0;
    request_release(request);
    resume_record_outcome(&client->root.resume, outcome, request_is_call(request), &request->error);
    if (outcome && request->owned)
        take_result(request, outcome);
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
    complete(request, outcome, failure);
    if (request->owned)
        return;
    if (request->staged && !client->unreported_failure.code)
        client->unreported_failure = request->error;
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

static size_t get_texts(dcp_request *request, const struct buffer *texts, const char **out) {
    pthread_mutex_lock(&request->client->mutex);
    size_t size = texts->count;
    *out = buffer_text(texts);
    pthread_mutex_unlock(&request->client->mutex);
    return size;
}

size_t dcp_request_names(dcp_request *request, const char **names) {
    return get_texts(request, &request->names, names);
}

size_t dcp_request_warnings(dcp_request *request, const char **warnings) {
    return get_texts(request, &request->warnings, warnings);
}

size_t dcp_request_notices(dcp_request *request, const char **notices) {
    return get_texts(request, &request->notices, notices);
}

int dcp_request_report(dcp_request *request, struct dcp_report *report) {
    pthread_mutex_lock(&request->client->mutex);
    struct dcp_report own = request->report;
    pthread_mutex_unlock(&request->client->mutex);
    if (report->size < sizeof *report)
        return error_set(last_error(), -EINVAL, "set the report's size to that of its struct");
    if (!own.size)
        return error_set(last_error(), -ENODATA, "only a save that has succeeded has a report");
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
    if (!request || request->client->fork_state.in_child)
        return;
    dcp_client *client = request->client;
    pthread_mutex_lock(&client->mutex);
    struct error cause;
    error_format(&cause, -ECANCELED, 0, "the call was interrupted");
    /* A request that is waiting to be sent again is unknown to any daemon, so it can end here. */
    if (!has_reached(request, DCP_STAGED) &&
        (client->disconnect_cause.code || request->resend.awaited)) {
        complete(request, NULL, &cause);
    } else if (!has_reached(request, DCP_STAGED)) {
        resend_drop(&request->resend);
        transfer_stop(&request->transfer);
        request->cancelled = true;
        sender_fail_request(&client->sender, request->id, &cause);
        /* The caller may free its GPU memory next, which is undefined while the worker has it
         * open. */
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

int request_wait_and_free(int started, dcp_request *request) {
    if (started < 0)
        return started;
    int r = dcp_wait(request, DCP_DONE, DCP_FOREVER);
    dcp_request_free(request);
    return r;
}
