/* Moves one stream between a staging buffer and storage, a few chunks at a time on worker threads,
 * keeping pace with the ports that fill or empty the staging buffer. */
#pragma once

#include "common/repo/stream_files.h"
#include "daemon/io/images.h"

enum pump_phase {
    PUMP_WAITING, /* for pump_start() */
    PUMP_OPENING,
    PUMP_RUNNING,
    PUMP_CLOSING,
    PUMP_DONE, /* written files are durable and in place */
    PUMP_DISCARDING,
    PUMP_STOPPED,
};

struct pump_step {
    struct work work;
    struct pump *pump;
    bool busy;
    const struct segment *segment;
    uint64_t begin, end;
    int result;
    struct error error;
};

struct pump {
    /* Set by the owner before pump_start(). */
    struct workers *workers;
    struct stream_files *files;
    unsigned depth;        /* steps at a time, from 1 to IO_THREADS_MAX */
    uint64_t *bytes_moved; /* a counter to add to, or NULL */
    /* Moves a chunk on a worker, as stream_files_move() does. NULL for that function. */
    int (*move)(void *context, const struct segment *segment, uint64_t at, uint8_t *data,
                size_t size, struct error *err);
    void *move_context;
    /* After every step. The owner may free the pump if it is done or stopped. */
    void (*changed)(void *context, const struct error *err);
    void *context;

    enum pump_phase phase;
    bool failed, cancelled;
    bool in_second_pass; /* over the frozen files that could not be shared */
    const struct lease *lease;
    uint64_t copied; /* by the ports */
    size_t segment;
    uint64_t next;
    unsigned busy;
    struct pump_step steps[IO_THREADS_MAX];
};

/* The depth of one of so many streams that share the threads. */
static inline unsigned pump_share(unsigned io_threads, const struct store *store, size_t streams) {
    return (unsigned)divide_up(MIN(MAX(io_threads, store->transfers), IO_THREADS_MAX),
                               MAX(streams, 1));
}

/* Opens the files. None of these functions calls back. */
void pump_start(struct pump *pump);

/* The ports have copied the stream up to `copied` into or out of the lease's staging buffer. */
void pump_feed(struct pump *pump, const struct lease *lease, uint64_t copied);

/* How far the ports may copy. */
uint64_t pump_limit(const struct pump *pump, const struct lease *lease);

/* Whether the pump is done with the staging buffer. */
bool pump_drained(const struct pump *pump);

/* Leads to PUMP_STOPPED, with the files removed that are not in place yet. Also valid when it is
 * done. */
void pump_cancel(struct pump *pump);
