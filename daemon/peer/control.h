/* The control service of control.proto, and gRPC's standard health check. */
#pragma once

#include "daemon/daemon.h"
#include "daemon/peer/rpc.h"

void control_serve(struct daemon *daemon, struct rpc_incoming *call, const char *method,
                   struct span request);
