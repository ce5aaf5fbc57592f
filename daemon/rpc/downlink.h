/* A coordinator's links to its members in other daemons. */
#pragma once

#include "daemon/rpc/link.h"
#include "daemon/rpc/peers.h"

/* Serves a member's call for a job that is coordinated here. Unless `only` is NULL, the job must be
 * one of that server's. */
void downlink_serve(struct peers *peers, const struct job_server *only, struct rpc_incoming *call,
                    enum peer_method method, struct span request);

/* Where the member calls from; empty if that is this machine. */
const char *downlink_host(const struct downlink *downlink);

/* Never calls back. */
void downlink_send(struct downlink *downlink, const Pb__Order *order);

/* Answers the calls that have waited long enough, and tells the coordinator of lost members. */
void downlinks_tick(struct job_link *link);

/* Whether an order is still on its way. */
bool downlinks_busy(const struct job_link *link);
void downlinks_close(struct job_link *link);
