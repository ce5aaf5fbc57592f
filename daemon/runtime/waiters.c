#include "daemon/runtime/waiters.h"

#include "common/base/machine.h"
#include "common/base/message.h"

void reply_send(struct reply_callback reply, int64_t step, const char *path,
                const struct error *err) {
    Dcpd__SaveReply message = DCPD__SAVE_REPLY__INIT;
    message.step = step;
    message.path = to_binary(span_of(path ? path : ""));
    if (reply.send)
        reply.send(reply.context, reply.request, &message, err && err->code ? err : NULL);
}

struct waiter *waiter_add(struct waiters *waiters, const void *subject,
                          struct reply_callback reply) {
    struct waiter *waiter = malloc(sizeof *waiter);
    if (!waiter) {
        reply_send(reply, -1, NULL, &(struct error){-ENOMEM, "out of memory"});
        return NULL;
    }
    *waiter = (struct waiter){.reply = reply, .subject = subject, .since_ms = now_ms()};
    TAILQ_INSERT_TAIL(waiters, waiter, link);
    return waiter;
}

void waiter_answer(struct waiters *waiters, struct waiter *waiter, int64_t step, const char *path,
                   const struct error *err) {
    TAILQ_REMOVE(waiters, waiter, link);
    reply_send(waiter->reply, step, path, err);
    free(waiter);
}

struct waiter *waiters_next(const struct waiters *waiters, const void *subject,
                            const struct waiter *after) {
    struct waiter *waiter = after ? TAILQ_NEXT(after, link) : TAILQ_FIRST(waiters);
    while (waiter && waiter->subject != subject)
        waiter = TAILQ_NEXT(waiter, link);
    return waiter;
}

void waiters_disconnect(struct waiters *waiters, const void *context) {
    struct waiter *waiter;
    TAILQ_FOREACH(waiter, waiters, link)
        if (waiter->reply.context == context)
            waiter->reply.send = NULL;
}
