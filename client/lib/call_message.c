#include "client/lib/call_message.h"

#include <unistd.h>

#include "client/lib/digests.h"
#include "client/lib/gpu/fd_channel.h"
#include "client/lib/state/wire.h"

/* The folders and descriptors that go with a request's message. */
struct attachments {
    Pb__Folder *folder;
    Pb__Export *export;
    int descriptors[REQUEST_DESCRIPTORS_MAX]; /* with room for the GPU fd channel */
    size_t count;
};

static int send_call(dcp_request *request, Pb__Call *call, const struct attachments *attachments,
                     struct error *err) {
    dcp_client *client = request->client;
    call->requested = client->steps.save_requested;
    call->step = client->steps.save_requested ? client->steps.page->step : 0;
    int r = request_send(request, TO_DAEMON(0, CALL, call, call), attachments->descriptors,
                         attachments->count, err);
    client->steps.save_requested &= r < 0;
    return r;
}

static int send_state(dcp_request *request, const struct call_arguments *arguments,
                      const struct attachments *attachments, const struct blobs *values,
                      const vec_u64 *digests, struct error *err) {
    dcp_state *state = arguments->state;
    bool load = arguments->kind == REQUEST_LOAD;
    Pb__Blobs values_message = blobs_to_message(values);

    Pb__Scaling scaling = PB__SCALING__INIT;
    scaling.as_stored = (arguments->flags & DCP_AS_STORED) != 0;
    scaling.block_size = state->scale_block;
    scaling.through = state->through_dtype;
    Pb__LoadCall load_call = PB__LOAD_CALL__INIT;
    load_call.scaling = &scaling;
    load_call.allow_missing = (arguments->flags & DCP_ALLOW_MISSING) != 0;
    load_call.allow_resize = (arguments->flags & DCP_ALLOW_RESIZE) != 0;
    if (arguments->described)
        load_call.checkpoint_id = to_binary(checkpoint_id_span(&arguments->described->id));
    Pb__SaveCall save_call = PB__SAVE_CALL__INIT;
    save_call.values = &values_message;
    save_call.digests = digests->at;
    save_call.n_digests = digests->count;
    save_call.export = attachments->export;
    save_call.lazy = request->lazy;
    Pb__Call call = PB__CALL__INIT;
    call.kind_case = load ? PB__CALL__KIND_LOAD : PB__CALL__KIND_SAVE;
    if (load)
        call.load = &load_call;
    else
        call.save = &save_call;
    call.folder = attachments->folder;
    call.root = arguments->root;
    call.layout_hash = (ProtobufCBinaryData){sizeof state->hash, state->hash.bytes};
    call.layout = to_binary(buffer_span(&state->packed));
    call.gpu = gpu_shards_message(request->gpu);
    call.transport_bytes = request->gpu ? gpu_shards_bytes(request->gpu) : NULL;
    call.n_transport_bytes = request->gpu ? TRANSPORTS : 0;
    if (request->gpu)
        call.transport_reason = to_binary(span_of(gpu_shards_reason(request->gpu)));
    struct attachments all = *attachments;
    int socket = all.descriptors[all.count] = fd_channel_take_worker_end(request->gpu);
    all.count += socket >= 0;
    int r = send_call(request, &call, &all, err);
    if (socket >= 0)
        close(socket);
    return r;
}

/* Collects what the call takes from the state, and sends the call. */
static int send_save_or_load(dcp_request *request, const struct call_arguments *arguments,
                             const struct attachments *attachments, struct error *err) {
    dcp_state *state = arguments->state;
    if (!state)
        return error_set(err, -EINVAL, "a save or load needs a state");
    bool load = arguments->kind == REQUEST_LOAD;
    struct blobs values = {0};
    vec_u64 digests = {0};
    int r = state_pack(state, err);
    if (r == 0 && !load && !state_collect_values(state, &values))
        r = error_memory(err);
    struct change_check *change_check = request->lazy ? &request->client->change_check : NULL;
    if (r == 0 && request->lazy)
        r = change_check_start(change_check, state, err);
    request->client->gpu_choice.remote = request->client->connection.over_tcp;
    if (r == 0 && state->gpu_shards)
        r = gpu_shards_prepare(state, &request->client->gpu_choice, load, change_check,
                               &request->gpu, err);
    if (r == 0 && !load && request->client->world_size > 1)
        r = digests_collect(state, request->gpu, &digests, err);
    if (r == 0)
        r = send_state(request, arguments, attachments, &values, &digests, err);
    blobs_free(&values);
    vec_free(&digests);
    return r;
}

static int send_query(dcp_request *request, const struct call_arguments *arguments,
                      const struct attachments *attachments, struct error *err) {
    struct blobs keys = {0};
    int r = 0;
    for (size_t i = 0; r == 0 && arguments->keys && i < arguments->key_count; i++)
        r = blobs_add(&keys, span_of(arguments->keys[i])) ? 0 : error_memory(err);
    Pb__Blobs keys_message = blobs_to_message(&keys);
    Pb__Query query = PB__QUERY__INIT;
    query.folder = attachments->folder;
    Pb__Describe describe = PB__DESCRIBE__INIT;
    describe.keys = arguments->keys ? &keys_message : NULL;
    describe.dtype = (uint32_t)arguments->dtype;
    if (attachments->export) {
        query.kind_case = PB__QUERY__KIND_EXPORT;
        query.export = attachments->export;
    } else if (arguments->list) {
        query.kind_case = PB__QUERY__KIND_LIST;
        query.list = arguments->list;
    } else {
        query.kind_case = PB__QUERY__KIND_DESCRIBE;
        query.describe = &describe;
    }
    if (r == 0)
        r = request_send(request, TO_DAEMON(0, QUERY, query, &query), attachments->descriptors,
                         attachments->count, err);
    blobs_free(&keys);
    return r;
}

static int send_resume(dcp_request *request, const struct call_arguments *arguments,
                       const struct attachments *attachments, struct error *err) {
    Pb__Call call = PB__CALL__INIT;
    Pb__ResumeCall resume = PB__RESUME_CALL__INIT;
    call.kind_case = PB__CALL__KIND_RESUME;
    call.resume = &resume;
    call.folder = attachments->folder;
    call.root = arguments->root;
    return send_call(request, &call, attachments, err);
}

static int send_closing(dcp_request *request, const struct call_arguments *arguments,
                        const struct attachments *attachments, struct error *err) {
    Pb__Root root = PB__ROOT__INIT;
    root.folder = attachments->folder;
    root.closing = true;
    root.clean = !(arguments->flags & DCP_KEEP_SNAPSHOTS);
    request->skippable = !request->client->root.options.memory;
    return request_send(request, TO_DAEMON(0, ROOT, root, &root), attachments->descriptors,
                        attachments->count, err);
}

int call_message_send(dcp_request *request, const struct call_arguments *arguments,
                      struct open_folder *folder, struct export_message *export,
                      struct error *err) {
    struct attachments attachments = {&folder->message, NULL, {folder->descriptor}, 1};
    if (export) {
        attachments.export = &export->message;
        attachments.descriptors[attachments.count++] = export->out.descriptor;
        if (export->message.copy_from)
            attachments.descriptors[attachments.count++] = export->copy_from.descriptor;
    }
    if (arguments->closes_root)
        return send_closing(request, arguments, &attachments, err);
    if (arguments->kind == REQUEST_QUERY)
        return send_query(request, arguments, &attachments, err);
    if (arguments->kind == REQUEST_RESUME)
        return send_resume(request, arguments, &attachments, err);
    return send_save_or_load(request, arguments, &attachments, err);
}

int call_message_send_refusal(dcp_request *request, const struct error *reason, struct error *err) {
    Pb__Failure failure = error_to_message(reason);
    Pb__Call call = PB__CALL__INIT;
    call.kind_case = PB__CALL__KIND_REFUSAL;
    call.refusal = &failure;
    return send_call(request, &call, &(struct attachments){0}, err);
}
