/* Asks another daemon for its status, with this daemon's certificate, for `dcpctl doctor`. */
#pragma once

#include "daemon/rpc/peers.h"
#include "proto/status.pb-c.h"

/* Gets a status, which it borrows, or else an error. */
typedef void status_answer(void *context, Pb__Status *status, const struct error *err);

/* The caller zeroes the struct, and sets `answer` and `context`. */
struct probe {
    status_answer *answer;
    void *context;
    struct rpc_channel *channel;
    struct rpc_outgoing *call;
};

/* Leads to one answer, perhaps at once, unless it is cancelled. */
void probe_start(struct probe *probe, struct peers *peers, const char *address);
void probe_cancel(struct probe *probe);
