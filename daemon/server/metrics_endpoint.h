/* Serves /metrics over HTTP, through libevent on a thread of its own. */
#pragma once

#include "daemon/job/job.h"

struct metrics_endpoint;

/* Sets *slot, which it borrows, unless there is no --metrics-listen. */
int metrics_endpoint_start(struct metrics_endpoint **slot, struct jobs *jobs, struct error *err);

/* Returns true once the endpoint has stopped and has cleared its slot. Accepts NULL. */
bool metrics_endpoint_stop(struct metrics_endpoint *endpoint);
