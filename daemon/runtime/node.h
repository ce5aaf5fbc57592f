/* This daemon's settings, identity and event loop, which most of its modules need. Except for the
 * constant fields, everything here belongs to the loop's thread. */
#pragma once

#include <uv.h>

#include "daemon/config/options.h"
#include "daemon/runtime/metrics.h"
#include "daemon/runtime/waiters.h"
#include "daemon/runtime/workers.h"

struct node {
    struct options options;
    uint64_t id; /* new at each start of the daemon */
    char name[256];
    unsigned cpus, io_threads;

    uv_loop_t loop;
    struct workers *workers;
    struct metrics metrics;
    struct waiters waiters;

    bool stopping;        /* the daemon finishes what is in flight, and takes nothing new */
    bool lost_a_step;     /* while it was stopping, a staged save or a snapshot missed storage */
    uint64_t progress_ms; /* when any job last moved a byte; no job's deadline depends on this */
};

/* The options are set, and the rest is zeroed. */
int node_init(struct node *node, struct error *err);

/* The loop has ended. */
void node_free(struct node *node);
