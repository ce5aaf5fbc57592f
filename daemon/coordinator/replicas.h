/* Noticing small leaves that differ between the ranks which hold them. */
#pragma once

#include "daemon/coordinator/job_plan.h"

/* `ready` has each member's report. Appends dotted names, each with a NUL. This is only a warning,
 * so it is left out if memory runs out. */
void replicas_compare(const struct job_plan *plan, Pb__Report *const *ready, struct buffer *names);
