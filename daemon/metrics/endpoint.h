/* Serves /metrics over HTTP, through libevent on a thread of its own. */
#pragma once

#include "daemon/daemon.h"

/* Does nothing without --metrics-listen. */
int endpoint_start(struct daemon *daemon, struct error *err);

/* Returns true once it has stopped. */
bool endpoint_stop(struct daemon *daemon);
