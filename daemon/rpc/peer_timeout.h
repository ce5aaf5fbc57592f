/* When to give up on a peer. Only time in which it is needed counts, so that a job rides out a
 * network fault between its saves. */
#pragma once

#include "common/base/util.h"

/* A connection that closes gets this long to come back. */
enum {
    REDIAL_MS = 1000
};

struct peer_timeout {
    uint64_t since_ms;  /* when the peer was last heard from, or not needed */
    uint64_t closed_ms; /* when its connection closed, or 0 */
};

/* Restarts the timeout but remembers a closed connection, since the message may be older than the
 * close. */
static inline void peer_timeout_renew(struct peer_timeout *timeout, uint64_t now) {
    timeout->since_ms = now;
}

static inline void peer_timeout_heard(struct peer_timeout *timeout, uint64_t now) {
    *timeout = (struct peer_timeout){now, 0};
}

static inline void peer_timeout_closed(struct peer_timeout *timeout, uint64_t now) {
    if (!timeout->closed_ms)
        timeout->closed_ms = now;
}

static inline bool peer_timeout_over(struct peer_timeout *timeout, bool needed, uint64_t silence_ms,
                                     uint64_t now) {
    if (!needed)
        peer_timeout_renew(timeout, now);
    return now - timeout->since_ms >= silence_ms ||
           (timeout->closed_ms && now >= MAX(timeout->closed_ms, timeout->since_ms) + REDIAL_MS);
}
