/* What `dcpctl status` shows. */
#pragma once

#include "daemon/job/job.h"
#include "daemon/rpc/probe.h"

/* Calls `answer` before it returns. */
void status_report(struct jobs *jobs, status_answer *answer, void *context);
