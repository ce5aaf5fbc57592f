#include "daemon/server/control.h"

#include "daemon/job/save_trigger.h"
#include "daemon/server/status.h"
#include "proto/health.pb-c.h"

static void answer_saved(void *call, uint64_t request, const Dcpd__SaveReply *reply,
                         const struct error *err) {
    (void)request;
    rpc_answer(call, reply, err);
}

static void answer_status(void *call, Pb__Status *status, const struct error *err) {
    rpc_answer(call, status, err);
}

/* If the caller has gone, the call is still answered when its wait ends, to no effect. */
static void save(struct jobs *jobs, struct rpc_incoming *call, const void *request) {
    save_trigger_save(jobs, request, (struct reply_callback){answer_saved, call, 0});
}

static void flush(struct jobs *jobs, struct rpc_incoming *call, const void *request) {
    save_trigger_flush(jobs, request, (struct reply_callback){answer_saved, call, 0});
}

static void status(struct jobs *jobs, struct rpc_incoming *call, const void *request) {
    (void)request;
    status_report(jobs, answer_status, call);
}

static void health(struct jobs *jobs, struct rpc_incoming *call, const void *request) {
    const char *service = ((const Pb__HealthRequest *)request)->service;
    bool known = !*service || !strcmp(service, "dcpd.Control") || !strcmp(service, "dcpd.Peer");
    struct error err;
    error_format(&err, -ENOENT, 0, "there is no such service");
    Pb__HealthReply reply = PB__HEALTH_REPLY__INIT;
    reply.status = jobs->node->stopping ? PB__HEALTH_REPLY__STATUS__NOT_SERVING
                                        : PB__HEALTH_REPLY__STATUS__SERVING;
    rpc_answer(call, &reply, known ? NULL : &err);
}

void control_serve(void *jobs, struct rpc_incoming *call, const char *method, struct span request) {
    static const struct {
        const char *name;
        const ProtobufCMessageDescriptor *type;
        void (*serve)(struct jobs *, struct rpc_incoming *, const void *);
    } methods[] = {
        {"/dcpd.Control/Save", &dcpd__save_request__descriptor, save},
        {"/dcpd.Control/Flush", &dcpd__flush_request__descriptor, flush},
        {"/dcpd.Control/Status", &dcpd__status_request__descriptor, status},
        {"/grpc.health.v1.Health/Check", &pb__health_request__descriptor, health},
    };
    struct error err;
    error_format(&err, -ENOSYS, 0, "dcpd " DCPD_VERSION " has no method %s",
                 show_text(span_of(method)).text);
    for (size_t i = 0; i < COUNT_OF(methods); i++) {
        if (strcmp(method, methods[i].name) != 0)
            continue;
        void *message = message_unpack(methods[i].type, request);
        if (message) {
            methods[i].serve(jobs, call, message);
            message_free(message);
            return;
        }
        error_format(&err, -EINVAL, 0, "the request is malformed");
    }
    rpc_answer(call, NULL, &err);
}
