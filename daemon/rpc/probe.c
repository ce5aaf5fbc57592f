#include "daemon/rpc/probe.h"

enum {
    PROBE_MS = 5000
};

void probe_cancel(struct probe *probe) {
    rpc_cancel(probe->call);
    if (probe->channel)
        rpc_channel_close(probe->channel);
    probe->call = NULL;
    probe->channel = NULL;
}

static void on_reply(void *context, struct span reply, const struct error *err) {
    static const struct error malformed = {-EBADMSG, "its answer is not that of a dcpd"};
    struct probe *probe = context;
    Pb__Status *status = err ? NULL : message_unpack(&pb__status__descriptor, reply);
    probe->call = NULL;
    probe_cancel(probe);
    probe->answer(probe->context, status, err || status ? err : &malformed);
    message_free(status);
}

void probe_start(struct probe *probe, struct peers *peers, const char *address) {
    Dcpd__StatusRequest request = DCPD__STATUS_REQUEST__INIT;
    struct error err;
    if (peers_dial(peers, address, &probe->channel, &err) == 0 &&
        !(probe->call = rpc_call(probe->channel, "/dcpd.Control/Status", &request, PROBE_MS,
                                 on_reply, probe)))
        (void)error_memory(&err);
    if (probe->call)
        return;
    probe_cancel(probe);
    probe->answer(probe->context, NULL, &err);
}
