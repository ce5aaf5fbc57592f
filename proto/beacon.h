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
    BEACON_TARGETS = 16
};

struct beacon_target {
    int64_t step; /* save at the first step from this on */
    bool stop;
};

struct beacon {
    /* Written by the rank. */
    _Atomic int64_t step; /* -1 before the first */
    _Atomic uint32_t taken;

    /* Written by the daemon. A slow rank may have several targets ahead of it. */
    _Atomic uint32_t held, posted;
    struct beacon_target targets[BEACON_TARGETS];
};
