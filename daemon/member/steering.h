/* Saves that are asked for from outside a job: the ranks' step pages, and those who wait. */
#pragma once

#include "daemon/member/job.h"

struct asker {
    /* Called once, perhaps at once: with the reply, or else with the error. May be NULL. */
    void (*answer)(void *context, uint64_t request, const Dcpd__SaveReply *reply,
                   const struct error *err);
    void *context;
    uint64_t request;
};

/* `path` and `err` may be NULL. */
void asker_tell(struct asker asker, int64_t step, const char *path, const struct error *err);

void steering_save(struct daemon *daemon, const Dcpd__SaveRequest *request, struct asker asker);
void steering_save_job(struct job *job, const Dcpd__SaveRequest *request, struct asker asker);
void steering_flush(struct daemon *daemon, const Dcpd__FlushRequest *request, struct asker asker);

/* No asker with this context is answered any more. */
void steering_drop(struct daemon *daemon, const void *context);

/* The trainer starts counting steps with this step page, whose descriptor is taken; or with -1
 * stops.
 */
void steering_set_step_page(struct trainer *trainer, int descriptor);

/* A HOLD or a TARGET. */
void steering_obey(struct job *job, const Pb__Order *order);

/* A rank has called, at this step, the save that was asked for. */
void steering_called(struct job *job, uint64_t sequence, int64_t step);

/* The part has its outcome. */
void steering_part_ended(const struct part *part);

/* Lets the ranks go on, and fails those who wait for a save that has not been called. */
void steering_fail(struct job *job, const struct error *cause);

void steering_tick(struct job *job, uint64_t now);

/* Whether it is waiting for the coordinator. */
bool steering_busy(const struct job *job);
