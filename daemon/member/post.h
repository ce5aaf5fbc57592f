/* Carries reports to a job's coordinator and its orders back. Within one daemon they are packed
 * as between two, so that one node runs the same code as many. */
#pragma once

#include "daemon/member/job.h"

/* With the hello of the job's first rank here. */
int post_open(struct job *job, const Pb__Hello *hello, struct error *err);

/* With rank 0's hello: this daemon coordinates. Appends to `ticket` if the hello asks for one. */
int post_host(struct job *job, const Pb__Hello *hello, struct buffer *ticket, struct error *err);

/* Borrows the report, and never calls back. */
void post_report(struct job *job, const Pb__Report *report);

/* Leaves the job, here and at its coordinator, as if this daemon had been lost. */
void post_give_up(struct job *job, const struct error *cause);

void post_tick(struct job *job);

/* Whether mail is under way or the coordinator has work. Only an idle post may be closed. */
bool post_busy(const struct job *job);
void post_close(struct job *job);
