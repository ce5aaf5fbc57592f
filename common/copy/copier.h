/* A copier copies a stream chunk by chunk on several threads. It never passes a limit, which the
 * daemon raises as storage catches up. Both libdcp and the CUDA worker use it. */
#pragma once

#include <pthread.h>

#include "common/base/error.h"
#include "common/base/pool.h"
#include "proto/client.pb-c.h"

enum {
    COPIER_MAX_THREADS = 64 /* for one backend */
};

/* A backend copies its own share of each chunk: the host's shards, or those of one GPU queue.
 * Backends run side by side, on the pool's threads. */
struct copy_backend {
    /* Copies the stream from `begin` to `end`. `staging` points to where `begin` lies in the
     * staging buffer. */
    int (*copy)(void *context, uint64_t begin, uint64_t end, uint8_t *staging, struct error *err);
    void *context;
    unsigned threads;
    /* For a backend of one thread whose `copy` only queues the work. `lag` is how many chunks may
     * still be in flight when `copy` returns, and `drain` waits for them. */
    unsigned lag;
    int (*drain)(void *context, struct error *err);
};

/* These are called on the pool's threads. */
struct copier_callbacks {
    /* Everything before `done` has been copied. This is not called for the end of the stream. */
    void (*progress)(void *context, uint64_t done);
    /* The last callback. Everything has been copied, unless `err` is set and the copy has
     * stopped. */
    void (*finished)(void *context, const struct error *err);
};

struct copier;

/* Checks that the transfer's sizes agree. Nothing is copied before the first copier_set_limit(). */
int copier_new(struct copier **out, const Pb__Transfer *transfer, uint8_t *staging,
               struct pool *pool, const struct copy_backend *backends, size_t backend_count,
               const struct copier_callbacks *callbacks, void *context, struct error *err);

/* Takes the `positions` of a Transfer or Window, before its limit. After a failure the limit must
 * not be raised. */
int copier_add_positions(struct copier *copier, const uint32_t *positions, size_t count,
                         struct error *err);

void copier_set_limit(struct copier *copier, uint64_t limit);

/* Stops the copy, waits for every callback to return, and frees the copier. `finished` may never
 * have been called. A callback must not call this. */
void copier_free(struct copier *copier);
