/* Takes the place of daemon/rpc/rpc.c and, through the linker's --wrap, of a few more functions. */
#include "tests/fuzz/mocks.h"

#include <netdb.h>
#include <sys/socket.h>
#include <uv.h>

#include "daemon/rpc/peers.h"
#include "proto/peer.pb-c.h"
#include "tests/fuzz/fuzz.h"

_Atomic uint64_t time_skipped_ms;

uint64_t __real_now_ms(void);

uint64_t __wrap_now_ms(void) {
    return __real_now_ms() + time_skipped_ms;
}

int __wrap_getaddrinfo(void) {
    return EAI_FAIL;
}

int __wrap_uv_spawn(uv_loop_t *loop, uv_process_t *process, const uv_process_options_t *options) {
    __typeof__(uv_spawn) __real_uv_spawn;
    uv_process_options_t nothing = *options;
    nothing.file = "/nonexistent";
    return __real_uv_spawn(loop, process, &nothing);
}

int __wrap_tcp_listen(const char *host, uint16_t *port, struct error *err) {
    (void)host;
    (void)err;
    int listening = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    INSIST(listening >= 0);
    INSIST(bind(listening, &(struct sockaddr){.sa_family = AF_UNIX}, sizeof(sa_family_t)) == 0 &&
           listen(listening, 1) == 0);
    *port = 1;
    return listening;
}

struct rpc_server {
    struct rpc_service service;
};

struct rpc_channel {
    uint64_t sent;
};

struct rpc_outgoing {
    struct rpc_channel *channel;
    uint64_t received;
    bool pushes;
    rpc_callback *callback;
    void *context;
    TAILQ_ENTRY(rpc_outgoing) link;
};

static struct rpc_server *newest;
static TAILQ_HEAD(, rpc_outgoing) calls = TAILQ_HEAD_INITIALIZER(calls);

struct rpc *rpc_start(struct workers *workers) {
    return (struct rpc *)workers;
}

bool rpc_stop(struct rpc *rpc) {
    (void)rpc;
    INSIST(TAILQ_EMPTY(&calls));
    return true;
}

int rpc_serve(struct rpc *rpc, const struct rpc_service *service, struct rpc_server **out,
              int *port, struct error *err) {
    (void)rpc;
    (void)err;
    *out = newest = malloc(sizeof *newest);
    INSIST(newest);
    newest->service = *service;
    *port = 1;
    return 0;
}

void rpc_server_close(struct rpc_server *server) {
    newest = newest == server ? NULL : newest;
    free(server);
}

/* A call is a block of memory, so the sanitizer insists on exactly one answer. */
void mock_incoming_call(const char *method, struct span request) {
    if (newest)
        newest->service.handler(newest->service.context, malloc(1), method, request);
}

void rpc_answer(struct rpc_incoming *call, const void *message, const struct error *err) {
    INSIST(message || err);
    free(call);
}

struct shown rpc_caller_host(const struct rpc_incoming *call) {
    (void)call;
    return (struct shown){"far"};
}

void rpc_watch(struct rpc_incoming *call, void (*gone)(void *context), void *context) {
    (void)call;
    (void)gone;
    (void)context;
}

struct rpc_channel *rpc_dial(struct rpc *rpc, const char *address,
                             const struct credentials *credentials) {
    (void)rpc;
    (void)address;
    (void)credentials;
    return calloc(1, sizeof(struct rpc_channel));
}

void rpc_channel_close(struct rpc_channel *channel) {
    free(channel);
}

struct rpc_outgoing *rpc_call(struct rpc_channel *channel, const char *method, const void *message,
                              uint64_t timeout_ms, rpc_callback *callback, void *context) {
    (void)timeout_ms;
    struct rpc_outgoing *call = malloc(sizeof *call);
    INSIST(call);
    *call = (struct rpc_outgoing){channel, .callback = callback, .context = context};
    const Dcpd__Packet *packet = message;
    if (((const ProtobufCMessage *)message)->descriptor == &dcpd__packet__descriptor)
        call->received = packet->offset + packet->bytes.len;
    call->pushes = strcmp(method, peer_methods[PEER_PUSH]) == 0;
    TAILQ_INSERT_TAIL(&calls, call, link);
    return call;
}

void rpc_cancel(struct rpc_outgoing *call) {
    if (call)
        TAILQ_REMOVE(&calls, call, link);
    free(call);
}

void mock_coordinator_reply(struct span bytes) {
    struct rpc_outgoing *call;
    TAILQ_FOREACH(call, &calls, link)
        if (call->pushes)
            break;
    if (!call && !(call = bytes.size ? TAILQ_FIRST(&calls) : NULL))
        return;
    Dcpd__Packet packet = DCPD__PACKET__INIT;
    packet.coordinator = 1;
    packet.received = call->received;
    packet.offset = call->channel->sent;
    packet.bytes = to_binary(bytes);
    call->channel->sent += bytes.size;
    struct buffer reply = {0};
    message_pack(&packet, &reply);
    struct rpc_outgoing answered = *call;
    rpc_cancel(call);
    answered.callback(answered.context, buffer_span(&reply), NULL);
    buffer_free(&reply);
}
