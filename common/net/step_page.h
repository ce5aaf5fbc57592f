/* A page that a rank shares with its daemon, so that a save can be asked for from outside without
 * a collective, or even a system call, in the training loop.
 *
 * The rank stores its step and then looks at `held`. The daemon sets `held` and then reads the
 * step. So either the daemon sees the new step or the rank sees the hold, and no rank gets past the
 * steps that the coordinator chooses from. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    STEP_TARGETS_MAX = 16
};

struct step_target {
    int64_t step; /* save at the first step from this on */
    bool stop;
};

struct step_page {
    /* Written by the rank. */
    _Atomic int64_t step; /* -1 before the first */
    _Atomic uint32_t taken;

    /* Written by the daemon. A slow rank may have several targets ahead of it. */
    _Atomic uint32_t held, posted;

    /* Written by the rank, even in a signal handler, and cleared when the rank takes a target that
     * satisfies it. Until such a target is posted, the daemon repeats the request at each tick. A
     * request therefore outlasts a daemon's restart, and waits for ranks that have yet to count
     * steps. */
    _Atomic uint32_t wanted;

    struct step_target targets[STEP_TARGETS_MAX]; /* written by the daemon */
};

enum {
    REQUESTED_SAVE = 1,
    REQUESTED_STOP = 2
};

/* Returns the rank's requests that no posted target satisfies. The rank clears `wanted` before it
 * advances `taken`, so reading them in the other order never shows a request that has been
 * served. */
static inline uint32_t step_page_unserved(const struct step_page *step_page) {
    uint32_t next = step_page->taken;
    uint32_t wanted = step_page->wanted;
    for (int i = 0; wanted && i < STEP_TARGETS_MAX && next != step_page->posted; i++, next++)
        wanted &= step_page->targets[next % STEP_TARGETS_MAX].stop ? 0 : REQUESTED_STOP;
    return wanted;
}
