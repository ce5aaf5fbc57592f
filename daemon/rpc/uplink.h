/* A member's link to a coordinator in another daemon. */
#pragma once

#include "common/net/interfaces.h"
#include "daemon/rpc/link.h"
#include "daemon/rpc/rpc.h"

/* Tries the hosts one after another until the coordinator answers at one. link->host is the host
 * that was tried last. */
int uplink_open(struct job_link *link, const vec_hosts *hosts, const char *port,
                const struct credentials *credentials, struct error *err);

/* Never calls back. */
void uplink_send(struct uplink *uplink, const Pb__Report *report);

/* Calls again after a failure, and gives up the coordinator when further calls are of no use. */
void uplink_tick(struct uplink *uplink, bool needed);

/* Whether a report is still on its way. */
bool uplink_busy(const struct uplink *uplink);
const char *uplink_address(const struct uplink *uplink);

/* Cancels its calls. */
void uplink_hang_up(struct uplink *uplink);
void uplink_close(struct uplink *uplink);
