/* Unary calls over gRPC. This is the only module that knows gRPC: a thread drains its completion
 * queue, and everything else, callbacks included, happens on the loop. No callback is made within
 * a call to this module. */
#pragma once

#include "common/base/text.h"
#include "daemon/runtime/workers.h"

/* PEM text. Without a key, the connection is plain text. */
struct credentials {
    char *ca, *certificate, *key;
};

struct rpc;
struct rpc_server;
struct rpc_incoming;
struct rpc_channel;
struct rpc_outgoing;

struct rpc *rpc_start(struct workers *workers);

/* Every server and channel must have been closed. Returns true once gRPC has stopped and `rpc` is
 * freed. */
bool rpc_stop(struct rpc *rpc);

/* Borrows the method and the request. Must lead to one rpc_answer(). */
typedef void rpc_handler(void *context, struct rpc_incoming *call, const char *method,
                         struct span request);

struct rpc_service {
    const char *address;
    const struct credentials *credentials;
    const char *const *names; /* a caller's certificate must bear one, if there are any; borrowed */
    size_t name_count;
    rpc_handler *handler;
    void *context;
};

int rpc_serve(struct rpc *rpc, const struct rpc_service *service, struct rpc_server **out,
              int *port, struct error *err);
/* The handler is not called again. */
void rpc_server_close(struct rpc_server *server);

/* Answers with the error, or if that is NULL with the message. The call is gone afterwards. */
void rpc_answer(struct rpc_incoming *call, const void *message, const struct error *err);

/* The caller's numeric address, without its port. */
struct shown rpc_caller_host(const struct rpc_incoming *call);

/* For a call that is kept: `gone` is called if the caller gives up or its connection closes. */
void rpc_watch(struct rpc_incoming *call, void (*gone)(void *context), void *context);

struct rpc_channel *rpc_dial(struct rpc *rpc, const char *address,
                             const struct credentials *credentials);
void rpc_channel_close(struct rpc_channel *channel);

/* Without a reply, err->code is -ECONNREFUSED for a server that cannot be reached, -ETIMEDOUT at
 * the deadline, or what the server answered with. */
typedef void rpc_callback(void *context, struct span reply, const struct error *err);

/* `method` is a constant. NULL if memory runs out. */
struct rpc_outgoing *rpc_call(struct rpc_channel *channel, const char *method, const void *message,
                              uint64_t timeout_ms, rpc_callback *callback, void *context);
/* Its callback will not be called. Accepts NULL. */
void rpc_cancel(struct rpc_outgoing *call);
