/* Carries reports to a job's coordinator and its orders back. They are packed even within one
 * daemon, so that one node runs the same code as many. */
#pragma once

#include "daemon/member/job.h"

int post_open(struct job *job, struct error *err);

/* Borrows the report, and never calls back. */
void post_report(struct job *job, const Pb__Report *report);

void post_tick(struct job *job);

/* Whether mail is under way or the coordinator has work. Only an idle post may be closed. */
bool post_busy(const struct job *job);
void post_close(struct job *job);
