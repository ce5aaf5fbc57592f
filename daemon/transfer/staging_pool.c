#include "daemon/transfer/staging_pool.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/base/text.h"
#include "common/copy/mapping.h"

#define CHUNK_MAX (4 * MIB)
#define RESERVE_MAX (64 * MIB)
/* A save gets this much to stream through however little is free, since it must not fail. */
#define STREAMING_MIN (32 * MIB)

enum {
    RING_CHUNKS = 4, /* the least that keeps both the copy and storage busy */
    IDLE_PER_RANK = 4,
    MEASURE_AGAIN_MS = 1000,
};

static void grant_waiting(struct staging_pool *pool);

void staging_pool_init(struct staging_pool *pool, struct workers *workers, uint64_t budget,
                       const struct staging_calls *calls, void *context) {
    *pool = (struct staging_pool){
        .workers = workers, .budget = budget, .limit = budget, .calls = calls, .context = context};
    TAILQ_INIT(&pool->all);
    TAILQ_INIT(&pool->waiting);
}

/* Takes the descriptor. */
static int wrap(struct staging_pool *pool, int descriptor, bool unbudgeted,
                struct staging_buffer **out, struct error *err) {
    struct staging_buffer *staging = malloc(sizeof *staging);
    struct stat status = {0};
    void *data = MAP_FAILED;
    if (staging && fstat(descriptor, &status) == 0)
        data = staging_map(descriptor, (size_t)status.st_size);
    uint64_t size = (uint64_t)status.st_size;
    if (data == MAP_FAILED) {
        int r = error_system(err, -errno, "mapping a staging buffer of %s", show_size(size).text);
        close(descriptor);
        free(staging);
        return r;
    }
    *staging = (struct staging_buffer){.id = ++pool->next_id,
                                       .size = size,
                                       .descriptor = descriptor,
                                       .data = data,
                                       .inode = status.st_ino,
                                       .pool = pool,
                                       .unbudgeted = unbudgeted};
    if (!unbudgeted) {
        pool->held += size;
        TAILQ_INSERT_TAIL(&pool->all, staging, link);
    }
    *out = staging;
    return 0;
}

static int create(struct staging_pool *pool, uint64_t size, bool unbudgeted,
                  struct staging_buffer **out, struct error *err) {
    int descriptor = memfd_create(unbudgeted ? "dcpd-manifest" : "dcpd-staging",
                                  MFD_CLOEXEC | MFD_ALLOW_SEALING);
    /* Sealed, since a client that shrank it would kill the daemon with SIGBUS. */
    if (descriptor >= 0 && ftruncate(descriptor, (off_t)size) == 0 &&
        fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        return wrap(pool, descriptor, unbudgeted, out, err);
    int r = error_system(err, -errno, "creating a staging buffer of %s", show_size(size).text);
    if (descriptor >= 0)
        close(descriptor);
    return r;
}

int staging_new_unbudgeted(struct staging_pool *pool, uint64_t size, struct staging_buffer **out,
                           struct error *err) {
    return create(pool, size, true, out, err);
}

int staging_adopt(struct staging_pool *pool, int descriptor, uint32_t rank, bool unbudgeted,
                  struct staging_buffer **out, struct error *err) {
    int r = wrap(pool, descriptor, unbudgeted, out, err);
    if (r != 0 || unbudgeted)
        return r;
    struct staging_buffer *staging = *out;
    staging->rank = rank;
    staging->busy = staging->kept = staging->touched = true;
    pool->busy += staging->size;
    pool->limit = MIN(MAX(pool->limit, pool->held), pool->budget);
    if (pool->busy <= pool->budget)
        return 0;
    staging_release(staging, true);
    return error_set(err, -ENOMEM, "it does not fit into --memory");
}

static void free_pages(struct work *work) {
    struct staging_buffer *staging = CONTAINER_OF(work, struct staging_buffer, work);
    munmap(staging->data, staging->size);
    /* Frees the memory even while a stopped client still has it mapped. */
    if (!staging->in_fd_store)
        fallocate(staging->descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
                  (off_t)staging->size);
    close(staging->descriptor);
}

static void destroyed(struct work *work) {
    struct staging_buffer *staging = CONTAINER_OF(work, struct staging_buffer, work);
    struct staging_pool *pool = staging->pool;
    pool->held -= staging->unbudgeted ? 0 : staging->size;
    vec_free(&staging->mappers);
    free(staging);
    grant_waiting(pool);
}

/* The buffer's bytes count as held until a worker thread has freed its pages. */
static void destroy(struct staging_buffer *staging) {
    struct staging_pool *pool = staging->pool;
    if (!staging->unbudgeted) {
        TAILQ_REMOVE(&pool->all, staging, link);
        pool->calls->forget(pool->context, staging->id);
    }
    staging->work = (struct work){.run = free_pages, .done = destroyed};
    work_submit(pool->workers, &staging->work);
}

struct allocation allocation_of(struct staging_buffer *staging, uint64_t stream_size) {
    return (struct allocation){
        .staging = staging, .ring_size = stream_size, .chunk_size = CHUNK_MAX};
}

static uint64_t least_ring(const struct staging_request *request,
                           const struct allocation *allocation) {
    return MIN(allocation->wanted, RING_CHUNKS * request->unit);
}

/* Shares out `available` bytes, in proportion if they are too few. Returns the bytes used. */
static uint64_t size_rings(const struct staging_request *request, uint64_t available,
                           uint64_t wanted, uint64_t least) {
    uint64_t used = 0;
    for (size_t i = 0; i < request->count; i++) {
        struct allocation *allocation = &request->allocations[i];
        uint64_t ring = allocation->wanted, floor = least_ring(request, allocation);
        if (wanted > available)
            ring = floor + (uint64_t)((unsigned __int128)(ring - floor) * (available - least) /
                                      (wanted - least));
        uint64_t chunk = request->unit;
        while (chunk < CHUNK_MAX && 2 * chunk * RING_CHUNKS <= ring)
            chunk *= 2;
        allocation->chunk_size = chunk;
        allocation->ring_size = ring < allocation->wanted ? round_down(ring, chunk) : ring;
        used += allocation->ring_size;
    }
    return used;
}

static bool has_exited(pid_t pid) {
    return pid > 0 && kill(pid, 0) < 0 && errno == ESRCH;
}

void staging_note_mapper(struct staging_buffer *staging, pid_t pid) {
    for (size_t i = 0; i < staging->mappers.count; i++)
        if (staging->mappers.at[i] == pid)
            return;
    for (size_t i = staging->mappers.count; i--;)
        if (has_exited(staging->mappers.at[i]))
            staging->mappers.at[i] = staging->mappers.at[--staging->mappers.count];
    staging->untracked |= !vec_push(&staging->mappers, pid);
}

/* A mapping cannot be taken back, and a stray write through it would damage another job's bytes.
 * A process of another PID namespace is taken to have ended with its job. */
static bool may_pass_to(const struct staging_buffer *staging, const void *owner) {
    for (size_t i = 0; i < staging->mappers.count; i++) {
        pid_t pid = staging->mappers.at[i];
        if (pid ? !staging->pool->calls->has_process(owner, pid) && !has_exited(pid)
                : staging->owner && staging->owner != owner)
            return false;
    }
    return !staging->untracked;
}

/* Finds the idle buffer that fits best, and prefers those that this rank has mapped already. */
static struct staging_buffer *find_idle(const struct staging_pool *pool,
                                        const struct staging_request *request,
                                        const struct allocation *allocation, uint64_t slack) {
    struct staging_buffer *staging, *best = NULL;
    bool best_is_own = false;
    if (!request->brief)
        slack = MIN(slack, allocation->ring_size);
    TAILQ_FOREACH(staging, &pool->all, link) {
        if (staging->busy || staging->chosen || staging->size < allocation->ring_size ||
            staging->size - allocation->ring_size > slack)
            continue;
        bool own = staging->owner == request->owner && staging->rank == allocation->rank;
        /* Taking a running rank's buffer would only move the cost of a new buffer to that rank. */
        if ((!own && staging->owner && !request->brief) || !may_pass_to(staging, request->owner))
            continue;
        if (!best || own > best_is_own || (own == best_is_own && staging->size <= best->size)) {
            best = staging;
            best_is_own = own;
        }
    }
    return best;
}

/* Whether `fresh` more bytes fit now. If not, they will once the staging buffers dropped here are
 * gone. */
static bool make_room(struct staging_pool *pool, uint64_t fresh) {
    struct staging_buffer *staging, *next;
    uint64_t staying = 0;
    TAILQ_FOREACH(staging, &pool->all, link)
        staying += staging->size;
    TAILQ_FOREACH_SAFE(staging, &pool->all, link, next) {
        if (staying + fresh > pool->limit && !staging->busy && !staging->chosen) {
            staying -= staging->size;
            destroy(staging);
        }
    }
    return pool->held + fresh <= pool->limit;
}

/* Whether the owner has a staging buffer that is going to be released. */
static bool holds_any(const struct staging_pool *pool, const void *owner) {
    const struct staging_buffer *staging;
    TAILQ_FOREACH(staging, &pool->all, link)
        if (staging->busy && !staging->kept && staging->owner == owner)
            return true;
    return false;
}

/* Gives each allocation an idle or a new staging buffer. Idle buffers may be larger than needed by
 * `slack` bytes in all. Returns -EAGAIN while dropped buffers are still being freed. */
static int take(struct staging_pool *pool, struct staging_request *request, uint64_t slack,
                struct error *err) {
    uint64_t fresh = 0;
    for (size_t i = 0; i < request->count; i++) {
        struct allocation *allocation = &request->allocations[i];
        allocation->staging =
            allocation->ring_size ? find_idle(pool, request, allocation, slack) : NULL;
        if (allocation->staging) {
            allocation->staging->chosen = true;
            slack -= allocation->staging->size - allocation->ring_size;
        } else {
            fresh += allocation->ring_size;
        }
    }
    int r = make_room(pool, fresh) ? 0 : -EAGAIN;
    for (size_t i = 0; r == 0 && i < request->count; i++)
        if (request->allocations[i].ring_size && !request->allocations[i].staging)
            r = create(pool, request->allocations[i].ring_size, false,
                       &request->allocations[i].staging, err);
    for (size_t i = 0; i < request->count; i++) {
        struct staging_buffer *staging = request->allocations[i].staging;
        if (!staging)
            continue;
        staging->chosen = false;
        if (r < 0) {
            request->allocations[i].staging = NULL;
            continue;
        }
        /* After a brief use, the buffer still belongs to the rank that saves through it. */
        if (!request->brief || staging->owner != request->owner)
            staging->rank = request->allocations[i].rank;
        staging->owner = request->owner;
        staging->busy = true;
        pool->busy += staging->size;
    }
    return r;
}

/* A job whose storage hangs, or whose rank stops in its copy, keeps its staging buffers. Enough
 * stays free for other jobs to stream through. */
static uint64_t reserve_of(const struct staging_pool *pool) {
    return MIN(pool->limit / 16, RESERVE_MAX);
}

static uint64_t available_to(const struct staging_pool *pool, const struct staging_request *request,
                             uint64_t wanted, uint64_t least) {
    uint64_t unused = pool->limit - pool->busy;
    if (request->whole || (request->lasting && wanted <= unused))
        return unused;
    if (holds_any(pool, request->owner))
        return unused - MIN(unused, reserve_of(pool));
    return MAX(unused - MIN(unused / 2, reserve_of(pool)), MIN(least, unused));
}

uint64_t staging_touched_bytes(const struct staging_buffer *staging) {
    struct stat status;
    return fstat(staging->descriptor, &status) == 0
               ? MIN(staging->size, (uint64_t)status.st_blocks * 512)
               : staging->size;
}

void staging_pool_measure(struct staging_pool *pool, const void *owner) {
    /* Pages that have yet to be touched are promised, but the system still counts them as free. */
    uint64_t untouched = 0;
    const struct staging_buffer *staging;
    TAILQ_FOREACH(staging, &pool->all, link)
        untouched += staging->size - staging_touched_bytes(staging);
    int64_t spare = pool->calls->memory_to_spare(owner) - (int64_t)untouched;
    uint64_t possible = pool->held + (uint64_t)MAX(spare, 0);
    pool->limit = MIN(MAX(possible, pool->busy + STREAMING_MIN), pool->budget);
}

/* A snapshot that a resume has loaded still belongs to the earlier attempt or to no job, so buffers
 * without an owner count too. */
static bool will_serve(const struct staging_buffer *staging, const void *owner,
                       const struct allocation *allocation) {
    return staging->rank == allocation->rank && staging->size >= allocation->wanted &&
           staging->size - allocation->wanted <= allocation->wanted &&
           (staging->owner == owner || (!staging->owner && may_pass_to(staging, owner)));
}

void staging_pool_provide(struct staging_pool *pool, const void *owner,
                          const struct allocation *allocation, unsigned count,
                          void (*visit)(void *context, struct staging_buffer *staging),
                          void *context) {
    struct staging_buffer *staging;
    TAILQ_FOREACH(staging, &pool->all, link) {
        if (count && will_serve(staging, owner, allocation)) {
            staging->owner = owner;
            visit(context, staging);
            count--;
        }
    }
    struct error ignored;
    for (; count && pool->held + allocation->wanted + reserve_of(pool) <= pool->limit &&
           create(pool, allocation->wanted, false, &staging, &ignored) == 0;
         count--) {
        staging->owner = owner;
        staging->rank = allocation->rank;
        staging->touched = true;
        visit(context, staging);
    }
}

static bool fits_idle_buffers(const struct staging_pool *pool,
                              const struct staging_request *request) {
    bool fits = true;
    for (size_t i = 0; fits && i < request->count; i++) {
        struct allocation whole = request->allocations[i];
        whole.ring_size = whole.wanted;
        struct staging_buffer *idle =
            whole.wanted ? find_idle(pool, request, &whole, UINT64_MAX) : NULL;
        if (idle)
            idle->chosen = true;
        fits = idle || !whole.wanted;
    }
    struct staging_buffer *staging;
    TAILQ_FOREACH(staging, &pool->all, link)
        staging->chosen = false;
    return fits;
}

/* Returns 0, -EAGAIN to wait, or an error. */
static int try_grant(struct staging_pool *pool, struct staging_request *request,
                     struct error *err) {
    uint64_t wanted = 0, least = 0;
    for (size_t i = 0; i < request->count; i++) {
        wanted += request->allocations[i].wanted;
        least += least_ring(request, &request->allocations[i]);
    }
    /* A steady save reuses its staging buffers, and does not pay for measuring. */
    if ((wanted > available_to(pool, request, wanted, least) ||
         !fits_idle_buffers(pool, request)) &&
        (!request->measured_ms || now_ms() - request->measured_ms >= MEASURE_AGAIN_MS)) {
        staging_pool_measure(pool, request->owner);
        request->measured_ms = now_ms();
    }
    pool->limit = MIN(MAX(pool->limit, pool->busy + least), pool->budget);
    if ((request->brief ? least : wanted) > available_to(pool, request, wanted, least))
        pool->calls->reclaim(pool->context);
    uint64_t available = available_to(pool, request, wanted, least);
    if (request->whole && wanted > available)
        return error_set(err, -ENOSPC, "it needs %s of memory, and only %s of %s is free",
                         show_size(wanted).text, show_size(available).text,
                         pool->limit < pool->budget ? "the node's or the job's" : "--memory");
    if (least > pool->limit)
        return error_set(err, -ENOMEM,
                         "dcpd may use %s of memory, and this node's ranks need at least %s; raise "
                         "--memory (DCPD_MEMORY)",
                         show_size(pool->limit).text, show_size(least).text);
    /* Streaming beside the job's own earlier save would only compete with it for storage. */
    if (least > available || (wanted > available && holds_any(pool, request->owner)))
        return -EAGAIN;
    return take(pool, request, available - size_rings(request, available, wanted, least), err);
}

static void grant_waiting(struct staging_pool *pool) {
    pool->again = true;
    if (pool->paused)
        return;
    pool->paused++;
    while (pool->again) {
        pool->again = false;
        struct staging_request *request;
        TAILQ_FOREACH(request, &pool->waiting, link) {
            struct error err;
            int r = try_grant(pool, request, &err);
            if (r != -EAGAIN) {
                /* The answer may change the list in any way, so the search starts over. */
                staging_pool_cancel(pool, request);
                request->answer(request, r < 0 ? &err : NULL);
                pool->again = true;
                break;
            }
        }
    }
    pool->paused--;
}

void staging_pool_pause(struct staging_pool *pool) {
    pool->paused++;
}

void staging_pool_resume(struct staging_pool *pool) {
    if (--pool->paused == 0)
        grant_waiting(pool);
}

void staging_pool_request(struct staging_pool *pool, struct staging_request *request) {
    request->waiting = true;
    request->measured_ms = 0;
    TAILQ_INSERT_TAIL(&pool->waiting, request, link);
    grant_waiting(pool);
}

void staging_pool_cancel(struct staging_pool *pool, struct staging_request *request) {
    if (request->waiting)
        TAILQ_REMOVE(&pool->waiting, request, link);
    request->waiting = false;
}

/* A layout that keeps growing must not leave a trail of staging buffers that are too small. */
static void drop_surplus(struct staging_pool *pool, const struct staging_buffer *like) {
    struct staging_buffer *staging, *oldest = NULL;
    unsigned idle = 0;
    TAILQ_FOREACH(staging, &pool->all, link)
        if (!staging->busy && staging->owner == like->owner && staging->rank == like->rank &&
            !idle++)
            oldest = staging;
    if (idle > IDLE_PER_RANK)
        destroy(oldest);
}

void staging_release(struct staging_buffer *staging, bool tainted) {
    struct staging_pool *pool = staging->pool;
    if (staging->unbudgeted) {
        destroy(staging);
        return;
    }
    staging->busy = staging->kept = false;
    staging->touched = true;
    pool->busy -= staging->size;
    if (tainted || staging->in_fd_store) {
        destroy(staging);
    } else {
        TAILQ_REMOVE(&pool->all, staging, link);
        TAILQ_INSERT_TAIL(&pool->all, staging, link);
        drop_surplus(pool, staging);
    }
    grant_waiting(pool);
}

void staging_pool_disown(struct staging_pool *pool, const void *owner, uint64_t linger_ms) {
    struct staging_buffer *staging;
    TAILQ_FOREACH(staging, &pool->all, link) {
        if (staging->owner == owner) {
            staging->owner = NULL;
            staging->expires_ms = now_ms() + linger_ms;
        }
    }
}

void staging_pool_expire(struct staging_pool *pool, uint64_t time_ms) {
    struct staging_buffer *staging, *next;
    TAILQ_FOREACH_SAFE(staging, &pool->all, link, next)
        if (!staging->busy && !staging->owner && staging->expires_ms <= time_ms)
            destroy(staging);
}
