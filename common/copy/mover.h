/* Copies a stream chunk by chunk on several threads, never past a limit that the daemon raises as
 * storage catches up. libdcp and the CUDA worker both copy through one. */
#pragma once

#include <pthread.h>

#include "common/base/error.h"
#include "common/base/pool.h"
#include "proto/client.pb-c.h"

enum {
    MOVER_MAX_THREADS = 64 /* for a track */
};

/* Copies its own share of each chunk of the stream: the host's shards, or one GPU's. Tracks run
 * side by side, on the pool's threads. */
struct mover_track {
    /* Copies the stream from `begin` to `end`; `staging` is where `begin` lies. */
    int (*copy)(void *context, uint64_t begin, uint64_t end, uint8_t *staging, struct error *err);
    void *context;
    unsigned threads;
    /* For a track of one thread whose `copy` only queues: how many chunks may still be under way
     * when it returns, and how to wait for those. */
    unsigned lag;
    int (*drain)(void *context, struct error *err);
};

/* Called on the pool's threads. */
struct mover_calls {
    /* Everything before `done`, which is short of the end, has been copied. */
    void (*progress)(void *context, uint64_t done);
    /* The last call: all is copied, or with `err` the copying has stopped. */
    void (*finished)(void *context, const struct error *err);
};

struct mover;

/* Checks the transfer's sizes against each other. Nothing is copied before mover_allow(). */
int mover_new(struct mover **out, const Pb__Transfer *transfer, uint8_t *staging, struct pool *pool,
              const struct mover_track *tracks, size_t track_count, const struct mover_calls *calls,
              void *context, struct error *err);

void mover_allow(struct mover *mover, uint64_t limit);

/* Stops the copying, waits for every call to return, and frees. `finished` may never have been
 * called. Not callable from one of the calls. */
void mover_free(struct mover *mover);
