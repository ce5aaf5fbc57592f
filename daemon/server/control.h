/* The control service of control.proto, and gRPC's standard health check. */
#pragma once

#include "daemon/job/job.h"
#include "daemon/rpc/rpc.h"

/* An rpc_handler whose context is the daemon's `struct jobs`. */
void control_serve(void *jobs, struct rpc_incoming *call, const char *method, struct span request);
