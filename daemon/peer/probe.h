/* Asks another daemon for its status, with this one's certificate, for `dcpctl doctor`. */
#pragma once

#include "daemon/peer/peers.h"
#include "daemon/server/status.h"

/* Set the first two in a zeroed one. */
struct probe {
    status_answer *answer;
    void *context;
    struct rpc_channel *channel;
    struct rpc_outgoing *call;
};

/* Leads to one answer, perhaps at once, unless it is cancelled. */
void probe_start(struct probe *probe, struct daemon *daemon, const char *address);
void probe_cancel(struct probe *probe);
