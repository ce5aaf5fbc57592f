/* The pool of staging buffers: the daemon's shared memory, kept within its budget. Buffers are
 * reused, since touching a page for the first time costs far more than copying it. */
#pragma once

#include <sys/types.h>

#include "common/base/error.h"
#include "common/base/vec.h"
#include "daemon/runtime/workers.h"
#include "daemon/transfer/chunk_map.h"

/* How long a job's idle staging buffers wait for its next attempt. */
enum {
    IDLE_BUFFERS_MS = 60000
};

struct staging_buffer {
    uint64_t id, size;
    int descriptor;
    uint8_t *data;
    uint64_t inode;
    bool kept;        /* by a snapshot, so that nothing should wait for it to be released */
    bool in_fd_store; /* the fd store has it, so its pages stay when it goes */

    /* The rest belongs to the pool. */
    struct staging_pool *pool;
    const void *owner; /* the job that uses it or last did, until that job ends */
    uint32_t rank;
    bool busy, chosen, unbudgeted;
    bool touched;       /* it has been used before, so a copy into it takes no page faults */
    VEC(pid_t) mappers; /* the trainers that may have it mapped; 0 if in another PID namespace */
    bool untracked;     /* a mapper is missing from the list, since memory ran out */
    uint64_t expires_ms;
    struct work work;
    TAILQ_ENTRY(staging_buffer) link;
};

/* The staging memory for one stream. */
struct allocation {
    uint32_t rank;
    uint64_t wanted; /* a multiple of the request's unit; 0 needs no staging buffer */
    /* Set when granted. A ring smaller than `wanted` is a multiple of the chunk. */
    struct staging_buffer *staging;
    uint64_t ring_size, chunk_size;
    struct chunk_map map; /* if it has positions, they take the place of the ring */
};

/* Where byte `at` of the stream lies in memory. */
static inline uint8_t *allocation_address(const struct allocation *allocation, uint64_t at) {
    return allocation->staging->data + (allocation->map.positions
                                            ? chunk_map_offset(&allocation->map, at)
                                            : at % allocation->ring_size);
}

/* For a staging buffer that holds all of a stream. */
struct allocation allocation_of(struct staging_buffer *staging, uint64_t stream_size);

/* A request for several allocations. It gets all of them or none, so that a round never holds some
 * while it waits for more. */
struct staging_request {
    const void *owner;
    struct allocation *allocations;
    size_t count;
    uint64_t unit; /* a power of two */
    bool brief;    /* so short-lived that any larger idle staging buffer will do */
    bool whole;    /* fails with -ENOSPC where it would otherwise wait or stream */
    bool lasting;  /* for a snapshot, if it gets all that it wants */
    /* May be called within staging_pool_request(). With `err`, nothing was granted. */
    void (*answer)(struct staging_request *request, const struct error *err);
    bool waiting;
    uint64_t measured_ms; /* when the free memory was last measured for it */
    TAILQ_ENTRY(staging_request) link;
};

struct staging_calls {
    /* Told of a staging buffer that is about to go, so that it can be unmapped elsewhere. */
    void (*forget)(void *context, uint64_t id);
    void (*reclaim)(void *context); /* releases spare buffers when room is short */
    bool (*has_process)(const void *owner, pid_t pid);
    int64_t (*memory_to_spare)(const void *owner); /* may be negative */
};

struct staging_pool {
    struct workers *workers;
    uint64_t budget; /* --memory */
    uint64_t limit;  /* the budget, or less if less was free when that was last measured */
    uint64_t held, busy, next_id;
    const struct staging_calls *calls;
    void *context;
    TAILQ_HEAD(, staging_buffer) all; /* least recently used first */
    TAILQ_HEAD(, staging_request) waiting;
    unsigned paused;
    bool again;
};

void staging_pool_init(struct staging_pool *pool, struct workers *workers, uint64_t budget,
                       const struct staging_calls *calls, void *context);

/* How much of the buffer has its pages. */
uint64_t staging_touched_bytes(const struct staging_buffer *staging);

/* Sets the limit by what is free now, as any request does that needs a new staging buffer. */
void staging_pool_measure(struct staging_pool *pool, const void *owner);

void staging_pool_request(struct staging_pool *pool, struct staging_request *request);
void staging_pool_cancel(struct staging_pool *pool, struct staging_request *request);

/* Makes sure that the allocation's rank has `count` staging buffers that hold all that it wants,
 * busy ones included, as far as memory is free. Calls `visit` for each. */
void staging_pool_provide(struct staging_pool *pool, const void *owner,
                          const struct allocation *allocation, unsigned count,
                          void (*visit)(void *context, struct staging_buffer *staging),
                          void *context);

/* Notes that a trainer may have the staging buffer mapped. While that trainer lives, the buffer
 * goes only to jobs that the trainer is a rank of. */
void staging_note_mapper(struct staging_buffer *staging, pid_t pid);

/* A staging buffer that another process may still be copying into is `tainted`, and is never used
 * again. */
void staging_release(struct staging_buffer *staging, bool tainted);

/* No request is answered while the pool is paused. Resuming retries the waiting requests. */
void staging_pool_pause(struct staging_pool *pool);
void staging_pool_resume(struct staging_pool *pool);

/* Makes a staging buffer for a snapshot's manifest. Like the daemon's other records, it is outside
 * the budget. */
int staging_new_unbudgeted(struct staging_pool *pool, uint64_t size, struct staging_buffer **out,
                           struct error *err);

/* Makes a kept staging buffer from a descriptor that an earlier run of the daemon has left. Takes
 * the descriptor. */
int staging_adopt(struct staging_pool *pool, int descriptor, uint32_t rank, bool unbudgeted,
                  struct staging_buffer **out, struct error *err);

/* The owner's staging buffers lose their owner, and stay for `linger_ms` for any other job to use.
 * An `owner` of NULL means the buffers that have none. */
void staging_pool_disown(struct staging_pool *pool, const void *owner, uint64_t linger_ms);

/* Drops the idle staging buffers that have expired by then. */
void staging_pool_expire(struct staging_pool *pool, uint64_t time_ms);
