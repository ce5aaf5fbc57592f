/* What `dcpctl status` shows. */
#pragma once

#include "daemon/job/job.h"
#include "daemon/rpc/probe.h"

/* Answers at once. */
void status_report(struct jobs *jobs, status_answer *answer, void *context);
