#include "daemon/rpc/rpc.h"

#include <grpc/byte_buffer.h>
#include <grpc/byte_buffer_reader.h>
#include <grpc/grpc.h>
#include <grpc/grpc_security.h>
#include <grpc/support/alloc.h>
#include <stdatomic.h>
/* Later releases than Debian's 1.51 have moved part of grpc_security.h here. */
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif

#include "common/base/machine.h"
#include "common/base/message.h"

/* Calls that a server can take before the loop has handled the earlier ones. */
enum {
    ACCEPTS = 8
};

struct rpc {
    struct workers *workers;
    grpc_completion_queue *queue;
    pthread_t thread;
    size_t objects; /* servers, channels and calls */
};

/* Carries a batch's completion from gRPC's thread to the loop. */
struct tag {
    struct work work;
    atomic_bool ok; /* so that ThreadSanitizer, which cannot look into gRPC, sees the handover */
};

static struct tag *arm(struct tag *tag, void (*done)(struct work *)) {
    tag->work = (struct work){.done = done};
    tag->ok = false;
    return tag;
}

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it is a member's name. */
#define OWNER(work_pointer, type, tag_field) CONTAINER_OF(work_pointer, type, tag_field.work)

static const struct {
    int code;
    grpc_status_code status;
} statuses[] = {
    {-ECONNREFUSED, GRPC_STATUS_UNAVAILABLE}, {-ETIMEDOUT, GRPC_STATUS_DEADLINE_EXCEEDED},
    {-ENOENT, GRPC_STATUS_NOT_FOUND},         {-EINVAL, GRPC_STATUS_INVALID_ARGUMENT},
    {-EACCES, GRPC_STATUS_PERMISSION_DENIED}, {-ENOSYS, GRPC_STATUS_UNIMPLEMENTED},
    {-ECONNREFUSED, GRPC_STATUS_CANCELLED},
};

static void *drain(void *argument) {
    struct rpc *rpc = argument;
    for (;;) {
        grpc_event event =
            grpc_completion_queue_next(rpc->queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
        if (event.type == GRPC_QUEUE_SHUTDOWN)
            return NULL;
        if (event.type == GRPC_OP_COMPLETE) {
            struct tag *tag = event.tag;
            atomic_exchange(&tag->ok, event.success);
            work_submit(rpc->workers, &tag->work);
        }
    }
}

struct rpc *rpc_start(struct workers *workers) {
    struct rpc *rpc = calloc(1, sizeof *rpc);
    if (!rpc)
        return NULL;
    grpc_init();
    rpc->workers = workers;
    rpc->queue = grpc_completion_queue_create_for_next(NULL);
    if (thread_start(&rpc->thread, drain, rpc) == 0)
        return rpc;
    grpc_completion_queue_destroy(rpc->queue);
    free(rpc);
    return NULL;
}

bool rpc_stop(struct rpc *rpc) {
    if (rpc->objects)
        return false;
    grpc_completion_queue_shutdown(rpc->queue);
    pthread_join(rpc->thread, NULL);
    grpc_completion_queue_destroy(rpc->queue);
    grpc_shutdown_blocking();
    free(rpc);
    return true;
}

#define ARGUMENT(name, number)    \
    {                             \
        GRPC_ARG_INTEGER, name, { \
            .integer = (number)   \
        }                         \
    }

/* Calls have deadlines and come at least every few seconds, so keepalive stays off. */
static const grpc_channel_args *channel_arguments(void) {
    static grpc_arg list[] = {
        ARGUMENT(GRPC_ARG_ALLOW_REUSEPORT, 0),
        ARGUMENT(GRPC_ARG_ENABLE_HTTP_PROXY, 0),
        ARGUMENT(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1),
        ARGUMENT(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1),
        ARGUMENT(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100),
        ARGUMENT(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500),
    };
    static const grpc_channel_args arguments = {COUNT_OF(list), list};
    return &arguments;
}

static grpc_byte_buffer *pack(const void *message) {
    grpc_slice slice = grpc_slice_malloc(protobuf_c_message_get_packed_size(message));
    protobuf_c_message_pack(message, GRPC_SLICE_START_PTR(slice));
    grpc_byte_buffer *buffer = grpc_raw_byte_buffer_create(&slice, 1);
    grpc_slice_unref(slice);
    return buffer;
}

static grpc_slice flatten(grpc_byte_buffer *buffer) {
    grpc_byte_buffer_reader reader;
    if (!buffer || !grpc_byte_buffer_reader_init(&reader, buffer))
        return grpc_empty_slice();
    grpc_slice slice = grpc_byte_buffer_reader_readall(&reader);
    grpc_byte_buffer_reader_destroy(&reader);
    return slice;
}

static struct span span_of_slice(const grpc_slice *slice) {
    return (struct span){GRPC_SLICE_START_PTR(*slice), GRPC_SLICE_LENGTH(*slice)};
}

static void start_batch(struct rpc *rpc, grpc_call *call, const grpc_op *operations, size_t count,
                        struct tag *tag, void (*done)(struct work *)) {
    if (grpc_call_start_batch(call, operations, count, arm(tag, done), NULL) != GRPC_CALL_OK)
        work_submit(rpc->workers, &tag->work);
}

struct rpc_server {
    struct rpc *rpc;
    struct rpc_service service;
    grpc_server *server;
    unsigned references;
    bool closed;
    struct tag shut;
};

struct rpc_incoming {
    struct rpc_server *server;
    unsigned references;
    grpc_call *call;
    grpc_call_details details;
    grpc_metadata_array metadata;
    grpc_byte_buffer *request, *reply;
    int cancelled;
    bool ended_early;
    struct tag accepted, received, ended, answered;
    void (*gone)(void *context);
    void *context;
};

static void server_unref(struct rpc_server *server) {
    if (--server->references)
        return;
    grpc_server_destroy(server->server);
    server->rpc->objects--;
    free(server);
}

static void incoming_unref(struct rpc_incoming *call) {
    if (--call->references)
        return;
    grpc_byte_buffer_destroy(call->request);
    grpc_byte_buffer_destroy(call->reply);
    grpc_metadata_array_destroy(&call->metadata);
    grpc_call_details_destroy(&call->details);
    if (call->call)
        grpc_call_unref(call->call);
    server_unref(call->server);
    free(call);
}

static void on_answered(struct work *work) {
    incoming_unref(OWNER(work, struct rpc_incoming, answered));
}

void rpc_answer(struct rpc_incoming *call, const void *message, const struct error *err) {
    grpc_status_code status = err ? GRPC_STATUS_ABORTED : GRPC_STATUS_OK;
    for (size_t i = COUNT_OF(statuses); err && i--;)
        if (statuses[i].code == err->code)
            status = statuses[i].status;
    grpc_slice details = grpc_slice_from_copied_string(err ? err->message : "");
    call->gone = NULL;
    call->reply = err ? NULL : pack(message);
    grpc_op operations[] = {
        {.op = GRPC_OP_SEND_INITIAL_METADATA},
        {.op = GRPC_OP_SEND_STATUS_FROM_SERVER,
         .data.send_status_from_server = {.status = status, .status_details = &details}},
        {.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = call->reply},
    };
    start_batch(call->server->rpc, call->call, operations, err ? 2 : 3, &call->answered,
                on_answered);
    grpc_slice_unref(details);
}

/* gRPC gives "ipv4:1.2.3.4:5" or "ipv6:[::1]:5", and may escape the brackets as in a URL. */
struct shown rpc_caller_host(const struct rpc_incoming *call) {
    struct shown host = {""};
    char *peer = grpc_call_get_peer(call->call);
    const char *start = strchr(peer, ':'), *end = strrchr(peer, ':');
    for (size_t used = 0; start && ++start < end && used + 1 < sizeof host.text;) {
        if (*start == '%')
            start += 2;
        else if (*start != '[' && *start != ']')
            host.text[used++] = *start;
    }
    gpr_free(peer);
    return host;
}

void rpc_watch(struct rpc_incoming *call, void (*gone)(void *context), void *context) {
    call->gone = gone;
    call->context = context;
}

/* A server verifies only the chain, so the name comes from the authenticated context. */
static bool is_allowed(const struct rpc_incoming *call) {
    const struct rpc_service *service = &call->server->service;
    grpc_auth_context *context = service->name_count ? grpc_call_auth_context(call->call) : NULL;
    if (!context)
        return !service->name_count;
    bool allowed = false;
    grpc_auth_property_iterator names = grpc_auth_context_peer_identity(context);
    for (const grpc_auth_property *name; (name = grpc_auth_property_iterator_next(&names));)
        for (size_t i = 0; i < service->name_count; i++)
            allowed |= span_equal(span_of(service->names[i]),
                                  (struct span){(uint8_t *)name->value, name->value_length});
    grpc_auth_context_release(context);
    return allowed;
}

static void on_received(struct work *work) {
    struct rpc_incoming *call = OWNER(work, struct rpc_incoming, received);
    const struct rpc_server *server = call->server;
    struct error err = {0};
    if (server->closed || !call->received.ok || !call->request || call->ended_early)
        error_format(&err, -ECONNREFUSED, 0, "the call was cut off");
    else if (!is_allowed(call))
        error_format(&err, -EACCES, 0, "this certificate's name is not among --tls-allow");
    if (err.code) {
        rpc_answer(call, NULL, &err);
        return;
    }
    grpc_slice request = flatten(call->request);
    char *method = grpc_slice_to_c_string(call->details.method);
    server->service.handler(server->service.context, call, method, span_of_slice(&request));
    gpr_free(method);
    grpc_slice_unref(request);
}

static void on_ended(struct work *work) {
    struct rpc_incoming *call = OWNER(work, struct rpc_incoming, ended);
    call->ended_early = true;
    if (call->gone)
        call->gone(call->context);
    incoming_unref(call);
}

static void accept_one(struct rpc_server *server);

static void on_accepted(struct work *work) {
    struct rpc_incoming *call = OWNER(work, struct rpc_incoming, accepted);
    struct rpc_server *server = call->server;
    if (!call->accepted.ok) {
        incoming_unref(call);
        return;
    }
    if (!server->closed)
        accept_one(server);
    call->references++;
    grpc_op end = {.op = GRPC_OP_RECV_CLOSE_ON_SERVER,
                   .data.recv_close_on_server.cancelled = &call->cancelled};
    grpc_op receive = {.op = GRPC_OP_RECV_MESSAGE,
                       .data.recv_message.recv_message = &call->request};
    start_batch(server->rpc, call->call, &end, 1, &call->ended, on_ended);
    start_batch(server->rpc, call->call, &receive, 1, &call->received, on_received);
}

static void accept_one(struct rpc_server *server) {
    /* Like gRPC's own allocations, this one aborts if it fails. */
    struct rpc_incoming *call = gpr_zalloc(sizeof *call);
    call->server = server;
    call->references = 1;
    arm(&call->accepted, on_accepted);
    server->references++;
    grpc_call_details_init(&call->details);
    grpc_metadata_array_init(&call->metadata);
    grpc_completion_queue *queue = server->rpc->queue;
    if (grpc_server_request_call(server->server, &call->call, &call->details, &call->metadata,
                                 queue, queue, &call->accepted) != GRPC_CALL_OK)
        work_submit(server->rpc->workers, &call->accepted.work);
}

int rpc_serve(struct rpc *rpc, const struct rpc_service *service, struct rpc_server **out,
              int *port, struct error *err) {
    struct rpc_server *server = malloc(sizeof *server);
    if (!server)
        return error_memory(err);
    *server = (struct rpc_server){rpc, *service, grpc_server_create(channel_arguments(), NULL),
                                  .references = 1};
    rpc->objects++;
    grpc_server_register_completion_queue(server->server, rpc->queue, NULL);
    const struct credentials *own = service->credentials;
    grpc_ssl_pem_key_cert_pair pair = {own->key, own->certificate};
    grpc_server_credentials *credentials =
        own->key ? grpc_ssl_server_credentials_create_ex(
                       own->ca, &pair, 1,
                       GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY, NULL)
                 : grpc_insecure_server_credentials_create();
    *port = grpc_server_add_http2_port(server->server, service->address, credentials);
    grpc_server_credentials_release(credentials);
    if (!*port) {
        server_unref(server);
        return error_set(err, -EADDRINUSE,
                         "cannot listen for peers on %s: the port is taken, or the address is not "
                         "this node's",
                         service->address);
    }
    grpc_server_start(server->server);
    for (int i = 0; i < ACCEPTS; i++)
        accept_one(server);
    *out = server;
    return 0;
}

static void on_shut(struct work *work) {
    server_unref(OWNER(work, struct rpc_server, shut));
}

void rpc_server_close(struct rpc_server *server) {
    if (!server)
        return;
    server->closed = true;
    arm(&server->shut, on_shut);
    grpc_server_shutdown_and_notify(server->server, server->rpc->queue, &server->shut);
    grpc_server_cancel_all_calls(server->server);
}

struct rpc_channel {
    struct rpc *rpc;
    grpc_channel *channel;
};

struct rpc_channel *rpc_dial(struct rpc *rpc, const char *address, const struct credentials *own) {
    struct rpc_channel *channel = malloc(sizeof *channel);
    if (!channel)
        return NULL;
    grpc_ssl_pem_key_cert_pair pair = {own->key, own->certificate};
    grpc_channel_credentials *credentials =
        own->key ? grpc_ssl_credentials_create(own->ca, &pair, NULL, NULL)
                 : grpc_insecure_credentials_create();
    *channel =
        (struct rpc_channel){rpc, grpc_channel_create(address, credentials, channel_arguments())};
    grpc_channel_credentials_release(credentials);
    rpc->objects++;
    return channel;
}

void rpc_channel_close(struct rpc_channel *channel) {
    if (!channel)
        return;
    grpc_channel_destroy(channel->channel);
    channel->rpc->objects--;
    free(channel);
}

struct rpc_outgoing {
    struct rpc *rpc;
    grpc_call *call;
    grpc_byte_buffer *request, *reply;
    grpc_metadata_array initial, trailing;
    grpc_status_code status;
    grpc_slice details;
    struct tag finished;
    rpc_callback *callback;
    void *context;
};

static void on_finished(struct work *work) {
    struct rpc_outgoing *call = OWNER(work, struct rpc_outgoing, finished);
    grpc_slice reply = flatten(call->reply);
    struct span details = span_of_slice(&call->details);
    struct error err;
    error_format(&err, -ECONNABORTED, 0, "%.*s", (int)MIN(details.size, 600), details.data);
    for (size_t i = 0; i < COUNT_OF(statuses); i++)
        if (statuses[i].status == call->status)
            err.code = statuses[i].code;
    if (call->callback)
        call->callback(call->context, span_of_slice(&reply),
                       call->status == GRPC_STATUS_OK ? NULL : &err);
    grpc_slice_unref(reply);
    grpc_slice_unref(call->details);
    grpc_byte_buffer_destroy(call->request);
    grpc_byte_buffer_destroy(call->reply);
    grpc_metadata_array_destroy(&call->initial);
    grpc_metadata_array_destroy(&call->trailing);
    grpc_call_unref(call->call);
    call->rpc->objects--;
    free(call);
}

struct rpc_outgoing *rpc_call(struct rpc_channel *channel, const char *method, const void *message,
                              uint64_t timeout_ms, rpc_callback *callback, void *context) {
    struct rpc_outgoing *call = malloc(sizeof *call);
    if (!call)
        return NULL;
    gpr_timespec deadline = gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                                         gpr_time_from_millis((int64_t)timeout_ms, GPR_TIMESPAN));
    *call = (struct rpc_outgoing){
        .rpc = channel->rpc,
        .call = grpc_channel_create_call(channel->channel, NULL, GRPC_PROPAGATE_DEFAULTS,
                                         channel->rpc->queue, grpc_slice_from_static_string(method),
                                         NULL, deadline, NULL),
        .request = pack(message),
        .status = GRPC_STATUS_UNAVAILABLE,
        .details = grpc_empty_slice(),
        .callback = callback,
        .context = context,
    };
    call->rpc->objects++;
    grpc_op operations[] = {
        {.op = GRPC_OP_SEND_INITIAL_METADATA},
        {.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = call->request},
        {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT},
        {.op = GRPC_OP_RECV_INITIAL_METADATA,
         .data.recv_initial_metadata.recv_initial_metadata = &call->initial},
        {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &call->reply},
        {.op = GRPC_OP_RECV_STATUS_ON_CLIENT,
         .data.recv_status_on_client = {&call->trailing, &call->status, &call->details, NULL}},
    };
    start_batch(call->rpc, call->call, operations, COUNT_OF(operations), &call->finished,
                on_finished);
    return call;
}

void rpc_cancel(struct rpc_outgoing *call) {
    if (!call)
        return;
    call->callback = NULL;
    grpc_call_cancel(call->call, NULL);
}
