/* Carries out a member's actions, and polls its rounds for the events that it needs. */
#pragma once

#include "daemon/job/job.h"

extern const struct member_host job_member_host;

/* Polls the woken rounds until none is left. Only the loop's own callbacks call this. */
void rounds_poll_woken(struct jobs *jobs);
