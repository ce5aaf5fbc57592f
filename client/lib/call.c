#include "client/lib/call.h"

#include <sys/socket.h>
#include <unistd.h>

#include "client/lib/digests.h"
#include "client/lib/export_order.h"
#include "client/lib/folder.h"
#include "client/lib/gpu/shards.h"
#include "client/lib/rejoin.h"
#include "client/lib/state_wire.h"
#include "client/lib/transfer.h"
#include "common/base/machine.h"
#include "common/net/step_page.h"

/* A call's sequence, and whether its state is free, depend on how the one before it went. */
static bool may_send(const dcp_client *client) {
    size_t count = 0;
    const dcp_request *request;
    TAILQ_FOREACH(request, &client->requests, link)
        if (++count == REQUESTS_MAX || (request_is_call(request) && !request->staged))
            return false;
    return true;
}

static void await_earlier_calls(dcp_client *client) {
    pthread_mutex_lock(&client->mutex);
    while (!may_send(client))
        pthread_cond_wait(&client->changed, &client->mutex);
    pthread_mutex_unlock(&client->mutex);
}

void calls_await(dcp_client *client) {
    pthread_mutex_lock(&client->mutex);
    while (!TAILQ_EMPTY(&client->requests))
        pthread_cond_wait(&client->changed, &client->mutex);
    pthread_mutex_unlock(&client->mutex);
}

int call_finish(int started, dcp_request *request) {
    if (started < 0)
        return started;
    int r = dcp_wait(request, DCP_DONE, DCP_FOREVER);
    dcp_request_free(request);
    return r;
}

/* The folders that go with a request. */
struct enclosures {
    Pb__Folder *folder;
    Pb__Export *export;
    int descriptors[4]; /* with room for the socket of GPU shards */
    size_t count;
};

/* Numbers the message and sends it, with the layout unless the daemon has that. The call mutex is
 * held. On success the listener will finish the request, even if there is no connection. */
static int send_request(dcp_request *request, Pb__ToDaemon *message,
                        const struct enclosures *enclosures, struct error *err) {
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
        client_send(client, buffer_span(&frame), enclosures->descriptors, enclosures->count);
        /* Without snapshots, a closing has nothing to tell a daemon that comes later. */
        if (call || !request->expendable)
            repeat_keep(&request->repeat, &frame, enclosures->descriptors, enclosures->count);
    }
    if (message->body_case == PB__TO_DAEMON__BODY_ROOT)
        root_forget(&client->root);
    pthread_mutex_unlock(&client->mutex);
    buffer_free(&frame);
    return r;
}

static int send_call(dcp_request *request, Pb__Call *call, const struct enclosures *enclosures,
                     struct error *err) {
    dcp_client *client = request->client;
    call->requested = client->requested;
    call->step = client->requested ? client->step_page->step : 0;
    int r = send_request(request, TO_DAEMON(0, CALL, call, call), enclosures, err);
    client->requested &= r < 0;
    return r;
}

/* Unless the other ranks hear that this one has skipped a call, they would pair their call with its
 * next. Without memory for a message, the end of the connection tells them. */
static void skip_unheard(dcp_client *client) {
    pthread_mutex_lock(&client->mutex);
    client->next_sequence++;
    shutdown(client->line.socket, SHUT_RDWR);
    pthread_mutex_unlock(&client->mutex);
}

/* The call mutex is held. */
static int refuse(dcp_client *client, const struct error *reason, struct error *err) {
    Pb__Failure failure = error_to_message(reason);
    Pb__Call call = PB__CALL__INIT;
    call.kind_case = PB__CALL__KIND_REFUSAL;
    call.refusal = &failure;
    dcp_request *request = malloc(sizeof *request);
    if (request)
        *request = (struct dcp_request){.client = client, .kind = REQUEST_REFUSE};
    int r = request ? send_call(request, &call, &(struct enclosures){0}, err) : error_memory(err);
    if (r != 0) {
        free(request);
        skip_unheard(client);
    }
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
    /* All ranks must pass over a damaged step, even if only this one has had to look at it. */
    if (client->root.resume.active && client->root.resume.query_code)
        cause.code = client->root.resume.query_code;
    r = refuse(client, &cause, err);
    pthread_mutex_unlock(&client->call_mutex);
    return r;
}

static int send_save_or_load(dcp_request *request, const struct order *order,
                             const struct enclosures *enclosures, struct error *err) {
    dcp_state *state = order->state;
    if (!state)
        return error_set(err, -EINVAL, "a save or load needs a state");
    bool load = order->kind == REQUEST_LOAD;
    struct blobs values = {0};
    vec_u64 digests = {0};
    int r = state_pack(state, err);
    if (r == 0 && !load && !state_collect_values(state, &values))
        r = error_memory(err);
    struct watch *watch = request->lazy ? &request->client->watch : NULL;
    if (r == 0 && watch)
        r = watch_start(watch, state, err);
    request->client->gpu_choice.remote = request->client->line.over_tcp;
    if (r == 0 && state->gpu_shards)
        r = gpu_shards_prepare(state, &request->client->gpu_choice, load, watch, &request->gpu,
                               err);
    if (r == 0 && !load && request->client->world_size > 1)
        r = digests_collect(state, request->gpu, &digests, err);
    if (r == 0) {
        Pb__Blobs values_message = blobs_to_message(&values);
        Pb__Scaling scaling = PB__SCALING__INIT;
        scaling.as_stored = (order->flags & DCP_AS_STORED) != 0;
        scaling.block_size = state->scale_block;
        scaling.through = state->through_dtype;
        Pb__LoadCall load_call = PB__LOAD_CALL__INIT;
        load_call.scaling = &scaling;
        load_call.allow_missing = (order->flags & DCP_ALLOW_MISSING) != 0;
        load_call.allow_resize = (order->flags & DCP_ALLOW_RESIZE) != 0;
        if (order->described)
            load_call.checkpoint_id = to_binary(checkpoint_id_span(&order->described->id));
        Pb__SaveCall save_call = PB__SAVE_CALL__INIT;
        save_call.values = &values_message;
        save_call.digests = digests.at;
        save_call.n_digests = digests.count;
        save_call.export = enclosures->export;
        save_call.lazy = request->lazy;
        Pb__Call call = PB__CALL__INIT;
        call.kind_case = load ? PB__CALL__KIND_LOAD : PB__CALL__KIND_SAVE;
        if (load)
            call.load = &load_call;
        else
            call.save = &save_call;
        call.folder = enclosures->folder;
        call.root = order->root;
        call.layout_hash = (ProtobufCBinaryData){sizeof state->hash, state->hash.bytes};
        call.layout = to_binary(buffer_span(&state->packed));
        call.gpu = gpu_shards_message(request->gpu);
        call.transport_bytes = request->gpu ? gpu_shards_bytes(request->gpu) : NULL;
        call.n_transport_bytes = request->gpu ? TRANSPORTS : 0;
        if (request->gpu)
            call.transport_reason = to_binary(span_of(gpu_shards_reason(request->gpu)));
        struct enclosures all = *enclosures;
        int socket = all.descriptors[all.count] = gpu_shards_take_socket(request->gpu);
        all.count += socket >= 0;
        r = send_call(request, &call, &all, err);
        if (socket >= 0)
            close(socket);
    }
    blobs_free(&values);
    vec_free(&digests);
    return r;
}

static int send_query(dcp_request *request, const struct order *order,
                      const struct enclosures *enclosures, struct error *err) {
    struct blobs keys = {0};
    int r = 0;
    for (size_t i = 0; r == 0 && order->keys && i < order->key_count; i++)
        r = blobs_add(&keys, span_of(order->keys[i])) ? 0 : error_memory(err);
    Pb__Blobs keys_message = blobs_to_message(&keys);
    Pb__Query query = PB__QUERY__INIT;
    query.folder = enclosures->folder;
    Pb__Describe describe = PB__DESCRIBE__INIT;
    describe.keys = order->keys ? &keys_message : NULL;
    describe.dtype = (uint32_t)order->dtype;
    if (enclosures->export) {
        query.kind_case = PB__QUERY__KIND_EXPORT;
        query.export = enclosures->export;
    } else if (order->list) {
        query.kind_case = PB__QUERY__KIND_LIST;
        query.list = order->list;
    } else {
        query.kind_case = PB__QUERY__KIND_DESCRIBE;
        query.describe = &describe;
    }
    if (r == 0)
        r = send_request(request, TO_DAEMON(0, QUERY, query, &query), enclosures, err);
    blobs_free(&keys);
    return r;
}

static int send_resume(dcp_request *request, const struct order *order,
                       const struct enclosures *enclosures, struct error *err) {
    Pb__Call call = PB__CALL__INIT;
    Pb__ResumeCall resume = PB__RESUME_CALL__INIT;
    call.kind_case = PB__CALL__KIND_RESUME;
    call.resume = &resume;
    call.folder = enclosures->folder;
    call.root = order->root;
    return send_call(request, &call, enclosures, err);
}

static int send_closing(dcp_request *request, const struct order *order,
                        const struct enclosures *enclosures, struct error *err) {
    Pb__Root root = PB__ROOT__INIT;
    root.folder = enclosures->folder;
    root.closing = true;
    root.clean = !(order->flags & DCP_KEEP_SNAPSHOTS);
    request->expendable = !request->client->root.options.memory;
    return send_request(request, TO_DAEMON(0, ROOT, root, &root), enclosures, err);
}

static int check_order(const dcp_client *client, const struct order *order, struct error *err) {
    if (order->refusal)
        return error_copy(err, order->refusal);
    if ((order->root || order->closes_root) && !client->root.open)
        return error_set(err, -EINVAL, "no root is open; call dcp_root_open() first");
    unsigned known = order->kind == REQUEST_LOAD
                         ? DCP_ALLOW_MISSING | DCP_ALLOW_RESIZE | DCP_AS_STORED
                     : order->kind == REQUEST_SAVE ? DCP_LAZY | DCP_CONFIRM
                     : order->closes_root          ? DCP_KEEP_SNAPSHOTS
                                                   : 0;
    if (order->flags & ~known)
        return error_set(err, -EINVAL, "libdcp " DCPD_VERSION " does not know the flags %#x",
                         order->flags);
    if (order->described && !order->described->described)
        return error_set(err, -EINVAL, "`described` must have been filled by dcp_describe()");
    if (order->state && order->kind != REQUEST_QUERY)
        return state_check_memory(order->state, order->kind == REQUEST_LOAD, err);
    if (order->state && order->state->layout.leaves.count)
        return error_set(err, -EINVAL, "dcp_describe() needs an empty state");
    return 0;
}

static int send_order(dcp_request *request, const struct order *order, struct open_folder *folder,
                      struct export_order *export, struct error *err) {
    struct enclosures enclosures = {&folder->message, NULL, {folder->descriptor}, 1};
    if (export) {
        enclosures.export = &export->message;
        enclosures.descriptors[enclosures.count++] = export->out.descriptor;
        if (export->message.copy_from)
            enclosures.descriptors[enclosures.count++] = export->copy_from.descriptor;
    }
    return (order->closes_root              ? send_closing
            : order->kind == REQUEST_QUERY  ? send_query
            : order->kind == REQUEST_RESUME ? send_resume
                                            : send_save_or_load)(request, order, &enclosures, err);
}

static int prepare_and_send(dcp_request *request, const struct order *order, struct error *err) {
    int r = order->state ? state_borrow(order->state, err) : 0;
    if (r < 0)
        return r;
    request->state = order->state;
    request->caller_confirms = order->kind == REQUEST_SAVE && order->flags & DCP_CONFIRM;
    request->lazy =
        request->caller_confirms || (order->kind == REQUEST_SAVE && order->flags & DCP_LAZY);
    if ((r = check_order(request->client, order, err)) < 0)
        return r;
    const struct client_root *root = &request->client->root;
    struct span snapshot = order->kind == REQUEST_SAVE || order->export
                               ? (struct span){0}
                               : resume_snapshot(&root->resume, order->folder);
    if (snapshot.size || order->closes_root || (order->root && !order->folder)) {
        struct open_folder own = root->folder;
        own.message.snapshot = to_binary(snapshot);
        request->expendable = order->kind == REQUEST_SAVE;
        return send_order(request, order, &own, NULL, err);
    }
    bool remote = request->client->line.over_tcp, save = order->kind == REQUEST_SAVE;
    struct open_folder folder;
    r = (remote ? folder_name : folder_open)(&folder, order->folder, save, err);
    if (r == 0 && order->export && (!save || request->client->rank == 0)) {
        struct export_order export;
        if ((r = export_order_make(&export, order->export, remote, err)) == 0)
            r = send_order(request, order, &folder, &export, err);
        export_order_free(&export);
    } else if (r == 0) {
        r = send_order(request, order, &folder, NULL, err);
    }
    folder_close(&folder);
    return r;
}

int call_start(dcp_client *client, const struct order *order, dcp_request **out) {
    struct error *err = last_error(), ignored;
    int r = client_check(client, err);
    if (r < 0)
        return r;
    dcp_request *request = malloc(sizeof *request);
    if (request)
        *request =
            (struct dcp_request){.client = client, .kind = order->kind, .step = -1, .owned = true};
    pthread_mutex_lock(&client->call_mutex);
    await_earlier_calls(client);
    r = request ? prepare_and_send(request, order, err) : error_memory(err);
    if (r < 0) {
        if (request)
            request_release(request);
        free(request);
        if (order->kind != REQUEST_QUERY)
            refuse(client, err, &ignored);
        else
            client->root.resume.query_code = r;
    } else {
        atomic_fetch_add(&client->references, 1);
        *out = request;
    }
    pthread_mutex_unlock(&client->call_mutex);
    return r;
}

int dcp_save(dcp_client *client, dcp_state *state, const char *folder, unsigned flags,
             dcp_request **out) {
    return dcp_save_and_export(client, state, folder, flags, NULL, out);
}

int dcp_save_and_export(dcp_client *client, dcp_state *state, const char *folder, unsigned flags,
                        const struct dcp_export *options, dcp_request **out) {
    return call_start(client,
                      &(struct order){REQUEST_SAVE, state, folder, flags, .export = options}, out);
}

int dcp_load(dcp_client *client, dcp_state *state, const char *folder, unsigned flags,
             const dcp_state *described, dcp_request **out) {
    return call_start(
        client, &(struct order){REQUEST_LOAD, state, folder, flags, .described = described}, out);
}

int dcp_describe(dcp_client *client, dcp_state *state, const char *folder, const char *const *keys,
                 size_t key_count, int dtype, dcp_request **out) {
    struct order order = {REQUEST_QUERY,          state,         folder, .keys = keys,
                          .key_count = key_count, .dtype = dtype};
    return call_start(client, &order, out);
}

int dcp_export(dcp_client *client, const char *folder, const struct dcp_export *options,
               dcp_request **out) {
    return call_start(client, &(struct order){REQUEST_QUERY, .folder = folder, .export = options},
                      out);
}

int dcp_list(dcp_client *client, const char *folder, dcp_request **out) {
    return call_start(
        client, &(struct order){REQUEST_QUERY, .folder = folder, .list = &(Pb__List)PB__LIST__INIT},
        out);
}
