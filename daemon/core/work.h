/* A piece of work that is too slow for the event loop. The core only describes such work. The
 * daemon runs it on a worker thread, and the simulation runs it when it likes. */
#pragma once

#include "common/base/pool.h"

struct work {
    void (*run)(struct work *work); /* on a worker thread; if NULL, `done` is only deferred */
    void (*done)(
        struct work *work); /* on the loop, never during the submission; may free the work */

    /* These belong to whoever runs the work. */
    struct workers *workers;
    struct task task;
};
