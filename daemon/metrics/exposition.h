/* The daemon's state in Prometheus's text format. */
#pragma once

#include "daemon/daemon.h"

void exposition_write(struct daemon *daemon, struct buffer *out);
