/* When to give up on a peer. Only time in which it is needed counts, so that a job rides out a
 * network fault between its saves. */
#pragma once

#include "common/base/util.h"

/* A connection that closes gets this long to come back. */
enum {
    REDIAL_MS = 1000
};

struct patience {
    uint64_t since_ms;  /* when the peer was last heard from, or not needed */
    uint64_t closed_ms; /* when its connection closed, or 0 */
};

/* For a message that may be older than the end of its connection. */
static inline void patience_renew(struct patience *patience, uint64_t now) {
    patience->since_ms = now;
}

static inline void patience_heard(struct patience *patience, uint64_t now) {
    *patience = (struct patience){now, 0};
}

static inline void patience_closed(struct patience *patience, uint64_t now) {
    if (!patience->closed_ms)
        patience->closed_ms = now;
}

static inline bool patience_over(struct patience *patience, bool needed, uint64_t silence_ms,
                                 uint64_t now) {
    if (!needed)
        patience_renew(patience, now);
    return now - patience->since_ms >= silence_ms ||
           (patience->closed_ms && now >= MAX(patience->closed_ms, patience->since_ms) + REDIAL_MS);
}
