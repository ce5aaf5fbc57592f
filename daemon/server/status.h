/* What `dcpctl status` shows. */
#pragma once

#include "daemon/daemon.h"
#include "daemon/io/channel.h"

void status_send(const struct daemon *daemon, struct channel *channel, uint64_t request);
