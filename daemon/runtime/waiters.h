/* The clients that wait for a step to become durable: after requesting a save or a flush, or after
 * closing a root. The daemon has one list of them. */
#pragma once

#include "common/base/error.h"
#include "common/base/util.h"
#include "proto/control.pb-c.h"

struct reply_callback {
    /* Called once, with the reply or else with the error. NULL if nobody wants the reply. */
    void (*send)(void *context, uint64_t request, const Dcpd__SaveReply *reply,
                 const struct error *err);
    void *context;
    uint64_t request;
};

/* `path` may be NULL. `err` may be NULL or hold no error. */
void reply_send(struct reply_callback reply, int64_t step, const char *path,
                const struct error *err);

struct waiter {
    struct reply_callback reply;
    const void *subject; /* the job; or while it waits for a flush, the snapshot cache */
    enum {
        FOR_TARGET, /* the coordinator is choosing the step to save */
        FOR_CALL,   /* the ranks have yet to reach `step` */
        FOR_ROUNDS, /* from `first_round` to `last_round` */
        FOR_FLUSH,  /* with `flush_number`; if 0, until the snapshot cache is idle */
    } waiting;
    bool until_durable, stop, then_flush;
    int64_t step;
    uint64_t first_round, last_round, flush_number;
    uint64_t since_ms;
    TAILQ_ENTRY(waiter) link;
};

TAILQ_HEAD(waiters, waiter);

/* If memory runs out, it sends that error as the reply and returns NULL. */
struct waiter *waiter_add(struct waiters *waiters, const void *subject,
                          struct reply_callback reply);

/* Sends the reply as reply_send() does, and frees the waiter. */
void waiter_answer(struct waiters *waiters, struct waiter *waiter, int64_t step, const char *path,
                   const struct error *err);

/* The subject's next waiter, or with NULL for `after` its first. NULL if there is none. */
struct waiter *waiters_next(const struct waiters *waiters, const void *subject,
                            const struct waiter *after);

/* Goes through a subject's waiters. The body may answer the current one. */
#define WAITERS_FOREACH(waiter, waiters, subject, next)   \
    for ((waiter) = waiters_next(waiters, subject, NULL); \
         (waiter) && ((next) = waiters_next(waiters, subject, waiter), 1); (waiter) = (next))

/* A client has gone, so no reply with this context is sent any more. Its requests still go on. */
void waiters_disconnect(struct waiters *waiters, const void *context);
