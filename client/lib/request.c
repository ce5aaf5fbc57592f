/* The functions of dcp.h that start, await and free requests. */
#include "client/lib/client.h"
#include "client/lib/folder.h"
#include "client/lib/gpu.h"
#include "client/lib/transfer.h"
#include "common/base/machine.h"
#include "proto/beacon.h"

void request_release(dcp_request *request) {
    transfer_stop(request);
    gpu_shards_free(request->gpu);
    request->gpu = NULL;
    if (request->state)
        state_give_back(request->state);
    request->state = NULL;
}

void request_finish(dcp_request *request, const Pb__Outcome *outcome, const struct error *failure) {
    dcp_client *client = request->client;
    transfer_stop(request);
    if (!outcome)
        request->error = *failure;
    else if (outcome->failure)
        error_from_message(outcome->failure, &request->error);
    else if (request->state && request->kind == REQUEST_LOAD)
        state_take_loaded(request->state, outcome, &request->error);
    else if (request->state && request->kind == REQUEST_DESCRIBE)
        state_take_described(request->state, outcome, &request->error);
    request_release(request);

    if (outcome && request->kind != REQUEST_DESCRIBE)
        client->next_sequence = MAX(client->next_sequence, outcome->sequence + 1);
    /* The daemon may not have kept the layout of a call that failed. */
    if (request->error.code)
        memset(client->sent_layouts, 0, sizeof client->sent_layouts);
    request->done = true;
    TAILQ_REMOVE(&client->requests, request, link);
    pthread_cond_broadcast(&client->changed);
    if (request->owned)
        return;
    if (request->staged && !client->unheard.code)
        client->unheard = request->error;
    free(request);
}

/* A call's sequence, and whether its state is free, depend on how the one before it went. */
static void await_earlier_calls(dcp_client *client) {
    pthread_mutex_lock(&client->mutex);
    for (const dcp_request *request = TAILQ_FIRST(&client->requests); request;) {
        if (request->kind == REQUEST_DESCRIBE || request->staged) {
            request = TAILQ_NEXT(request, link);
        } else {
            pthread_cond_wait(&client->changed, &client->mutex);
            request = TAILQ_FIRST(&client->requests);
        }
    }
    pthread_mutex_unlock(&client->mutex);
}

/* Numbers the message and sends it, with the layout unless the daemon has that. The call mutex is
 * held. On success the listener will finish the request, even if the connection has broken. */
static int send_request(dcp_request *request, Pb__ToDaemon *message, int descriptor,
                        struct error *err) {
    dcp_client *client = request->client;
    Pb__Call *call = message->body_case == PB__TO_DAEMON__BODY_CALL ? message->call : NULL;
    struct hash *sent =
        call && request->state ? &client->sent_layouts[request->kind == REQUEST_LOAD] : NULL;
    struct buffer frame = {0};
    pthread_mutex_lock(&client->mutex);
    message->request = request->id = ++client->next_id;
    if (call)
        call->sequence = client->next_sequence;
    if (sent && hash_equal(*sent, request->state->hash))
        call->layout.len = 0;
    int r =
        client->broken.code ? error_copy(err, &client->broken) : frame_pack(message, &frame, err);
    if (r == 0) {
        if (sent)
            *sent = request->state->hash;
        TAILQ_INSERT_TAIL(&client->requests, request, link);
    }
    pthread_mutex_unlock(&client->mutex);
    if (r == 0)
        client_send(client, buffer_span(&frame), descriptor);
    buffer_free(&frame);
    return r;
}

static int send_call(dcp_request *request, Pb__Call *call, int descriptor, struct error *err) {
    dcp_client *client = request->client;
    call->requested = client->requested;
    call->step = client->requested ? client->beacon->step : 0;
    int r = send_request(request, TO_DAEMON(0, CALL, call, call), descriptor, err);
    client->requested &= r < 0;
    return r;
}

/* The call mutex is held. */
static int refuse(dcp_client *client, const struct error *reason, struct error *err) {
    dcp_request *request = calloc(1, sizeof *request);
    if (!request)
        return error_memory(err);
    request->client = client;
    request->kind = REQUEST_REFUSE;
    Pb__Failure failure = error_to_message(reason);
    Pb__Call call = PB__CALL__INIT;
    call.kind = PB__CALL__KIND__REFUSE;
    call.failure = &failure;
    int r = send_call(request, &call, -1, err);
    if (r < 0)
        free(request);
    return r;
}

int dcp_refuse(dcp_client *client, const char *reason) {
    struct error cause, *err = last_error();
    error_format(&cause, -ECANCELED, 0, "%s", reason);
    int r = client_check(client, err);
    if (r < 0)
        return r;
    pthread_mutex_lock(&client->call_mutex);
    await_earlier_calls(client);
    r = refuse(client, &cause, err);
    pthread_mutex_unlock(&client->call_mutex);
    return r;
}

/* What a caller asks for. */
struct order {
    enum request_kind kind;
    dcp_state *state;
    const char *folder;
    unsigned flags;
    const dcp_state *described;
    const char *const *keys;
    size_t key_count;
};

static int send_save_or_load(dcp_request *request, const struct order *order,
                             struct open_folder *folder, struct error *err) {
    dcp_state *state = order->state;
    bool load = order->kind == REQUEST_LOAD;
    struct blobs values = {0};
    int r = state_pack(state, err);
    if (r == 0 && !load && !state_collect_values(state, &values))
        r = error_memory(err);
    if (r == 0 && state->gpu_shards)
        r = gpu_shards_prepare(state, !request->client->line.remote, &request->gpu, err);
    if (r == 0) {
        Pb__Blobs values_message = blobs_to_message(&values);
        Pb__Call call = PB__CALL__INIT;
        call.kind = load ? PB__CALL__KIND__LOAD : PB__CALL__KIND__SAVE;
        call.folder = &folder->message;
        call.layout_hash = (ProtobufCBinaryData){sizeof state->hash, state->hash.bytes};
        call.layout = to_binary(buffer_span(&state->packed));
        call.values = &values_message;
        call.gpu = gpu_shards_message(request->gpu);
        call.allow_missing = order->flags & DCP_ALLOW_MISSING;
        if (order->described)
            call.checkpoint_id = to_binary(checkpoint_id_span(&order->described->id));
        r = send_call(request, &call, folder->descriptor, err);
    }
    blobs_free(&values);
    return r;
}

static int send_describe(dcp_request *request, const struct order *order,
                         struct open_folder *folder, struct error *err) {
    struct blobs keys = {0};
    int r = 0;
    for (size_t i = 0; r == 0 && order->keys && i < order->key_count; i++)
        r = blobs_add(&keys, span_of(order->keys[i])) ? 0 : error_memory(err);
    Pb__Blobs keys_message = blobs_to_message(&keys);
    Pb__Describe describe = PB__DESCRIBE__INIT;
    describe.folder = &folder->message;
    describe.keys = order->keys ? &keys_message : NULL;
    if (r == 0)
        r = send_request(request, TO_DAEMON(0, DESCRIBE, describe, &describe), folder->descriptor,
                         err);
    blobs_free(&keys);
    return r;
}

static int check_order(const struct order *order, struct error *err) {
    if (order->flags & ~(order->kind == REQUEST_LOAD ? DCP_ALLOW_MISSING : 0))
        return error_set(err, -EINVAL, "libdcp " DCPD_VERSION " does not know the flags %#x",
                         order->flags);
    if (order->described && !order->described->described)
        return error_set(err, -EINVAL, "`described` must have been filled by dcp_describe()");
    if (order->kind != REQUEST_DESCRIBE)
        return state_check_memory(order->state, order->kind == REQUEST_LOAD, err);
    if (order->state->layout.leaves.count)
        return error_set(err, -EINVAL, "dcp_describe() needs an empty state");
    return 0;
}

static int prepare_and_send(dcp_request *request, const struct order *order, struct error *err) {
    int r = state_borrow(order->state, err);
    if (r < 0)
        return r;
    request->state = order->state;
    if ((r = check_order(order, err)) < 0)
        return r;
    struct open_folder folder;
    r = (request->client->line.remote ? folder_name : folder_open)(
        &folder, order->folder, order->kind == REQUEST_SAVE, err);
    if (r == 0)
        r = (order->kind == REQUEST_DESCRIBE ? send_describe : send_save_or_load)(request, order,
                                                                                  &folder, err);
    folder_close(&folder);
    return r;
}

static int start(dcp_client *client, const struct order *order, dcp_request **out) {
    struct error *err = last_error(), ignored;
    int r = client_check(client, err);
    if (r < 0)
        return r;
    dcp_request *request = malloc(sizeof *request);
    if (!request)
        return error_memory(err);
    *request = (struct dcp_request){.client = client, .kind = order->kind, .owned = true};
    pthread_mutex_lock(&client->call_mutex);
    await_earlier_calls(client);
    r = prepare_and_send(request, order, err);
    if (r < 0) {
        request_release(request);
        free(request);
        if (order->kind != REQUEST_DESCRIBE)
            refuse(client, err, &ignored);
    } else {
        atomic_fetch_add(&client->references, 1);
        *out = request;
    }
    pthread_mutex_unlock(&client->call_mutex);
    return r;
}

int dcp_save(dcp_client *client, dcp_state *state, const char *folder, unsigned flags,
             dcp_request **out) {
    return start(client, &(struct order){REQUEST_SAVE, state, folder, flags, NULL, NULL, 0}, out);
}

int dcp_load(dcp_client *client, dcp_state *state, const char *folder, unsigned flags,
             const dcp_state *described, dcp_request **out) {
    return start(client, &(struct order){REQUEST_LOAD, state, folder, flags, described, NULL, 0},
                 out);
}

int dcp_describe(dcp_client *client, dcp_state *state, const char *folder, const char *const *keys,
                 size_t key_count, dcp_request **out) {
    return start(client, &(struct order){REQUEST_DESCRIBE, state, folder, 0, NULL, keys, key_count},
                 out);
}

static bool has_reached(const dcp_request *request, enum dcp_milestone milestone) {
    return request->done || (milestone == DCP_STAGED && request->staged);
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

void dcp_request_free(dcp_request *request) {
    if (!request || request->client->forked)
        return;
    dcp_client *client = request->client;
    pthread_mutex_lock(&client->mutex);
    if (!has_reached(request, DCP_STAGED)) {
        struct error cause;
        error_format(&cause, -ECANCELED, 0, "the call was interrupted");
        transfer_stop(request);
        request->cancelled = true;
        client_send_progress(client, request->id, 0, &cause);
        /* Freeing GPU memory that the worker still has open is undefined. */
        while (gpu_shards_message(request->gpu) && !has_reached(request, DCP_STAGED))
            pthread_cond_wait(&client->changed, &client->mutex);
        request_release(request);
    }
    request->owned = false;
    if (request->done)
        free(request);
    pthread_mutex_unlock(&client->mutex);
    client_unref(client);
}
