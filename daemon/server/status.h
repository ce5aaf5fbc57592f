/* What `dcpctl status` shows. */
#pragma once

#include "daemon/daemon.h"

/* Calls `answer` at once, with the status or else with an error. */
void status_report(const struct daemon *daemon,
                   void (*answer)(void *context, Pb__Status *status, const struct error *err),
                   void *context);
