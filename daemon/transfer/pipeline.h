/* Moves one stream between a staging buffer and storage, a few chunks at a time on worker threads,
 * keeping pace with the copy sessions that fill or empty the staging buffer. */
#pragma once

#include "common/repo/stream_files.h"
#include "daemon/config/options.h"
#include "daemon/transfer/staging_pool.h"

enum pipeline_phase {
    PIPELINE_WAITING, /* for pipeline_start() */
    PIPELINE_OPENING,
    PIPELINE_RUNNING,
    PIPELINE_CLOSING,
    PIPELINE_DONE, /* written files are durable and in place */
    PIPELINE_DISCARDING,
    PIPELINE_STOPPED,
};

struct pipeline_step {
    struct work work;
    struct pipeline *pipeline;
    bool busy;
    const struct segment *segment;
    uint64_t begin, end;
    int result;
    struct error error;
};

struct pipeline {
    /* Set by the owner before pipeline_start(). */
    struct workers *workers;
    struct stream_files *files;
    unsigned depth;        /* steps at a time, from 1 to IO_THREADS_MAX */
    uint64_t *bytes_moved; /* a counter to add to, or NULL */
    /* Moves a chunk on a worker thread. If it is NULL, stream_files_move() is used. */
    int (*move)(void *context, const struct segment *segment, uint64_t at, uint8_t *data,
                size_t size, struct error *err);
    void *move_context;
    /* Called after every step. The owner may free the pipeline if it is done or stopped. */
    void (*changed)(void *context, const struct error *err);
    void *context;

    enum pipeline_phase phase;
    bool failed, cancelled;
    bool in_second_pass; /* over the frozen files that could not be shared */
    const struct allocation *allocation;
    uint64_t copied; /* by the copy sessions */
    size_t segment;
    uint64_t next;
    unsigned busy;
    struct pipeline_step steps[IO_THREADS_MAX];
};

/* The depth for each of `streams` streams that share the I/O threads. */
static inline unsigned pipeline_depth(unsigned io_threads, const struct store *store,
                                      size_t streams) {
    return (unsigned)divide_up(MIN(MAX(io_threads, store->transfers), IO_THREADS_MAX),
                               MAX(streams, 1));
}

/* Opens the files. None of these functions calls back. */
void pipeline_start(struct pipeline *pipeline);

/* The copy sessions have copied the stream up to `copied` into or out of the allocation's staging
 * buffer. */
void pipeline_feed(struct pipeline *pipeline, const struct allocation *allocation, uint64_t copied);

/* How far the stream has been written or read, without a gap. */
uint64_t pipeline_moved(const struct pipeline *pipeline);

/* How far the copy sessions may copy through a ring. */
uint64_t pipeline_limit(const struct pipeline *pipeline, const struct allocation *allocation);

/* Whether the pipeline is done with the staging buffer. */
bool pipeline_drained(const struct pipeline *pipeline);

/* Leads to PIPELINE_STOPPED, with the files removed that are not in place yet. It may also be
 * called when the pipeline is done. */
void pipeline_cancel(struct pipeline *pipeline);
