/* Saves and flushes that are requested from outside a job's training loop. For a save, the member
 * holds its ranks through their step pages while the coordinator chooses a step that none of them
 * has passed. */
#pragma once

#include "daemon/job/round.h"

/* Each of these leads to one reply, perhaps at once. save_trigger_save() and save_trigger_flush()
 * choose the job by the name in the request. */
void save_trigger_save(struct jobs *jobs, const Dcpd__SaveRequest *request,
                       struct reply_callback reply);
void save_trigger_save_job(struct job *job, const Dcpd__SaveRequest *request,
                           struct reply_callback reply);
void save_trigger_flush(struct jobs *jobs, const Dcpd__FlushRequest *request,
                        struct reply_callback reply);

/* The trainer starts counting steps in this page, whose descriptor is taken. With -1 it stops. */
void save_trigger_set_step_page(struct trainer *trainer, int descriptor);

/* Takes a HoldSteps or a Target. */
void save_trigger_receive(struct job *job, const Pb__Order *order);

/* A rank has called the requested save, at this step. */
void save_trigger_called(struct job *job, uint64_t sequence, int64_t step);

/* The round has its outcome. Repeating the call does no harm. */
void save_trigger_round_ended(const struct round *round);

/* Lets the ranks go on, and fails the requests whose save has not been called. */
void save_trigger_fail(struct job *job, const struct error *cause);

/* Passes on the ranks' own requests, and enforces deadlines. */
void save_trigger_tick(struct job *job);

/* Whether it is waiting for the coordinator. */
bool save_trigger_busy(const struct job *job);
