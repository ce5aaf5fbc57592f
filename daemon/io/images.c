#include "daemon/io/images.h"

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

static void grant_waiting(struct staging_pool *store);

void staging_pool_init(struct staging_pool *store, struct workers *workers, uint64_t budget,
                       const struct staging_calls *calls, void *context) {
    *store = (struct staging_pool){
        .workers = workers, .budget = budget, .limit = budget, .calls = calls, .context = context};
    TAILQ_INIT(&store->all);
    TAILQ_INIT(&store->waiting);
}

/* Takes the descriptor. */
static int wrap(struct staging_pool *store, int descriptor, bool aside, struct staging_buffer **out,
                struct error *err) {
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
    *staging = (struct staging_buffer){.id = ++store->next_id,
                                       .size = size,
                                       .descriptor = descriptor,
                                       .data = data,
                                       .inode = status.st_ino,
                                       .store = store,
                                       .aside = aside};
    if (!aside) {
        store->held += size;
        TAILQ_INSERT_TAIL(&store->all, staging, link);
    }
    *out = staging;
    return 0;
}

static int create(struct staging_pool *store, uint64_t size, bool aside,
                  struct staging_buffer **out, struct error *err) {
    int descriptor =
        memfd_create(aside ? "dcpd-manifest" : "dcpd-staging", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    /* Sealed, since a client that shrank it would kill the daemon with SIGBUS. */
    if (descriptor >= 0 && ftruncate(descriptor, (off_t)size) == 0 &&
        fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        return wrap(store, descriptor, aside, out, err);
    int r = error_system(err, -errno, "creating a staging buffer of %s", show_size(size).text);
    if (descriptor >= 0)
        close(descriptor);
    return r;
}

int staging_new_aside(struct staging_pool *store, uint64_t size, struct staging_buffer **out,
                      struct error *err) {
    return create(store, size, true, out, err);
}

int staging_adopt(struct staging_pool *store, int descriptor, uint32_t rank, bool aside,
                  struct staging_buffer **out, struct error *err) {
    int r = wrap(store, descriptor, aside, out, err);
    if (r != 0 || aside)
        return r;
    struct staging_buffer *staging = *out;
    staging->rank = rank;
    staging->busy = staging->kept = staging->touched = true;
    store->busy += staging->size;
    store->limit = MIN(MAX(store->limit, store->held), store->budget);
    if (store->busy <= store->budget)
        return 0;
    staging_release(staging, true);
    return error_set(err, -ENOMEM, "it does not fit into --memory");
}

static void free_pages(struct work *work) {
    struct staging_buffer *staging = CONTAINER_OF(work, struct staging_buffer, work);
    munmap(staging->data, staging->size);
    /* Frees the memory even while a stopped client still has it mapped. */
    if (!staging->spared)
        fallocate(staging->descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
                  (off_t)staging->size);
    close(staging->descriptor);
}

static void destroyed(struct work *work) {
    struct staging_buffer *staging = CONTAINER_OF(work, struct staging_buffer, work);
    struct staging_pool *store = staging->store;
    store->held -= staging->aside ? 0 : staging->size;
    vec_free(&staging->borrowers);
    free(staging);
    grant_waiting(store);
}

/* Its bytes count as held until they are really free. */
static void destroy(struct staging_buffer *staging) {
    struct staging_pool *store = staging->store;
    if (!staging->aside) {
        TAILQ_REMOVE(&store->all, staging, link);
        store->calls->forget(store->context, staging->id);
    }
    staging->work = (struct work){.run = free_pages, .done = destroyed};
    work_submit(store->workers, &staging->work);
}

struct lease lease_of(struct staging_buffer *staging, uint64_t stream_size) {
    return (struct lease){.staging = staging, .ring_size = stream_size, .chunk_size = CHUNK_MAX};
}

static uint64_t least_ring(const struct staging_request *request, const struct lease *lease) {
    return MIN(lease->wanted, RING_CHUNKS * request->unit);
}

/* Shares out `available` bytes, in proportion if they are too few. Returns the bytes used. */
static uint64_t size_rings(const struct staging_request *request, uint64_t available,
                           uint64_t wanted, uint64_t least) {
    uint64_t used = 0;
    for (size_t i = 0; i < request->count; i++) {
        struct lease *lease = &request->leases[i];
        uint64_t ring = lease->wanted, floor = least_ring(request, lease);
        if (wanted > available)
            ring = floor + (uint64_t)((unsigned __int128)(ring - floor) * (available - least) /
                                      (wanted - least));
        uint64_t chunk = request->unit;
        while (chunk < CHUNK_MAX && 2 * chunk * RING_CHUNKS <= ring)
            chunk *= 2;
        lease->chunk_size = chunk;
        lease->ring_size = ring < lease->wanted ? round_down(ring, chunk) : ring;
        used += lease->ring_size;
    }
    return used;
}

static bool has_exited(pid_t pid) {
    return pid > 0 && kill(pid, 0) < 0 && errno == ESRCH;
}

void staging_lend(struct staging_buffer *staging, pid_t pid) {
    for (size_t i = 0; i < staging->borrowers.count; i++)
        if (staging->borrowers.at[i] == pid)
            return;
    for (size_t i = staging->borrowers.count; i--;)
        if (has_exited(staging->borrowers.at[i]))
            staging->borrowers.at[i] = staging->borrowers.at[--staging->borrowers.count];
    staging->untracked |= !vec_push(&staging->borrowers, pid);
}

/* A mapping cannot be taken back, and a stray write through it would damage another job's bytes.
 * A process of another PID namespace is taken to have ended with its job. */
static bool may_pass_to(const struct staging_buffer *staging, const void *owner) {
    for (size_t i = 0; i < staging->borrowers.count; i++) {
        pid_t pid = staging->borrowers.at[i];
        if (pid ? !staging->store->calls->has_process(owner, pid) && !has_exited(pid)
                : staging->owner && staging->owner != owner)
            return false;
    }
    return !staging->untracked;
}

/* The closest fit, from among those that this rank has mapped already if there are any. */
static struct staging_buffer *find_idle(const struct staging_pool *store,
                                        const struct staging_request *request,
                                        const struct lease *lease, uint64_t slack) {
    struct staging_buffer *staging, *best = NULL;
    bool best_is_own = false;
    if (!request->brief)
        slack = MIN(slack, lease->ring_size);
    TAILQ_FOREACH(staging, &store->all, link) {
        if (staging->busy || staging->chosen || staging->size < lease->ring_size ||
            staging->size - lease->ring_size > slack)
            continue;
        bool own = staging->owner == request->owner && staging->rank == lease->rank;
        /* Taking one from a running rank would only move the cost of a new staging buffer to that
         * rank. */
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
static bool make_room(struct staging_pool *store, uint64_t fresh) {
    struct staging_buffer *staging, *next;
    uint64_t staying = 0;
    TAILQ_FOREACH(staging, &store->all, link)
        staying += staging->size;
    TAILQ_FOREACH_SAFE(staging, &store->all, link, next) {
        if (staying + fresh > store->limit && !staging->busy && !staging->chosen) {
            staying -= staging->size;
            destroy(staging);
        }
    }
    return store->held + fresh <= store->limit;
}

static bool holds_any(const struct staging_pool *store, const void *owner) {
    const struct staging_buffer *staging;
    TAILQ_FOREACH(staging, &store->all, link)
        if (staging->busy && !staging->kept && staging->owner == owner)
            return true;
    return false;
}

static int take(struct staging_pool *store, struct staging_request *request, uint64_t slack,
                struct error *err) {
    uint64_t fresh = 0;
    for (size_t i = 0; i < request->count; i++) {
        struct lease *lease = &request->leases[i];
        lease->staging = lease->ring_size ? find_idle(store, request, lease, slack) : NULL;
        if (lease->staging) {
            lease->staging->chosen = true;
            slack -= lease->staging->size - lease->ring_size;
        } else {
            fresh += lease->ring_size;
        }
    }
    int r = make_room(store, fresh) ? 0 : -EAGAIN;
    for (size_t i = 0; r == 0 && i < request->count; i++)
        if (request->leases[i].ring_size && !request->leases[i].staging)
            r = create(store, request->leases[i].ring_size, false, &request->leases[i].staging,
                       err);
    for (size_t i = 0; i < request->count; i++) {
        struct staging_buffer *staging = request->leases[i].staging;
        if (!staging)
            continue;
        staging->chosen = false;
        if (r < 0) {
            request->leases[i].staging = NULL;
            continue;
        }
        /* A brief use leaves a staging buffer with the rank that saves through it. */
        if (!request->brief || staging->owner != request->owner)
            staging->rank = request->leases[i].rank;
        staging->owner = request->owner;
        staging->busy = true;
        store->busy += staging->size;
    }
    return r;
}

/* A job whose storage hangs, or whose rank stops in its copy, keeps its staging buffers. Enough
 * stays free for other jobs to stream through. */
static uint64_t reserve_of(const struct staging_pool *store) {
    return MIN(store->limit / 16, RESERVE_MAX);
}

static uint64_t available_to(const struct staging_pool *store,
                             const struct staging_request *request, uint64_t wanted,
                             uint64_t least) {
    uint64_t unused = store->limit - store->busy;
    if (request->whole || (request->lasting && wanted <= unused))
        return unused;
    if (holds_any(store, request->owner))
        return unused - MIN(unused, reserve_of(store));
    return MAX(unused - MIN(unused / 2, reserve_of(store)), MIN(least, unused));
}

void staging_pool_measure(struct staging_pool *store, const void *owner) {
    /* Pages that have yet to be touched are promised, but the system still counts them as free. */
    uint64_t untouched = 0;
    const struct staging_buffer *staging;
    TAILQ_FOREACH(staging, &store->all, link) {
        struct stat status;
        if (fstat(staging->descriptor, &status) == 0)
            untouched += staging->size - MIN(staging->size, (uint64_t)status.st_blocks * 512);
    }
    int64_t spare = store->calls->memory_to_spare(owner) - (int64_t)untouched;
    uint64_t possible = store->held + (uint64_t)MAX(spare, 0);
    store->limit = MIN(MAX(possible, store->busy + STREAMING_MIN), store->budget);
}

/* A snapshot that a resume has loaded is still the earlier attempt's, or nobody's. */
static bool will_serve(const struct staging_buffer *staging, const void *owner,
                       const struct lease *lease) {
    return staging->rank == lease->rank && staging->size >= lease->wanted &&
           staging->size - lease->wanted <= lease->wanted &&
           (staging->owner == owner || (!staging->owner && may_pass_to(staging, owner)));
}

void staging_pool_provide(struct staging_pool *store, const void *owner, const struct lease *lease,
                          unsigned count,
                          void (*visit)(void *context, struct staging_buffer *staging),
                          void *context) {
    struct staging_buffer *staging;
    TAILQ_FOREACH(staging, &store->all, link) {
        if (count && will_serve(staging, owner, lease)) {
            staging->owner = owner;
            visit(context, staging);
            count--;
        }
    }
    struct error ignored;
    for (; count && store->held + lease->wanted + reserve_of(store) <= store->limit &&
           create(store, lease->wanted, false, &staging, &ignored) == 0;
         count--) {
        staging->owner = owner;
        staging->rank = lease->rank;
        staging->touched = true;
        visit(context, staging);
    }
}

static bool fits_idle_buffers(const struct staging_pool *store,
                              const struct staging_request *request) {
    bool fits = true;
    for (size_t i = 0; fits && i < request->count; i++) {
        struct lease whole = request->leases[i];
        whole.ring_size = whole.wanted;
        struct staging_buffer *idle =
            whole.wanted ? find_idle(store, request, &whole, UINT64_MAX) : NULL;
        if (idle)
            idle->chosen = true;
        fits = idle || !whole.wanted;
    }
    struct staging_buffer *staging;
    TAILQ_FOREACH(staging, &store->all, link)
        staging->chosen = false;
    return fits;
}

/* Returns 0, -EAGAIN to wait, or an error. */
static int try_grant(struct staging_pool *store, struct staging_request *request,
                     struct error *err) {
    uint64_t wanted = 0, least = 0;
    for (size_t i = 0; i < request->count; i++) {
        wanted += request->leases[i].wanted;
        least += least_ring(request, &request->leases[i]);
    }
    /* A steady save reuses its staging buffers, and does not pay for measuring. */
    if ((wanted > available_to(store, request, wanted, least) ||
         !fits_idle_buffers(store, request)) &&
        (!request->measured_ms || now_ms() - request->measured_ms >= MEASURE_AGAIN_MS)) {
        staging_pool_measure(store, request->owner);
        request->measured_ms = now_ms();
    }
    store->limit = MIN(MAX(store->limit, store->busy + least), store->budget);
    if ((request->brief ? least : wanted) > available_to(store, request, wanted, least))
        store->calls->reclaim(store->context);
    uint64_t available = available_to(store, request, wanted, least);
    if (request->whole && wanted > available)
        return error_set(err, -ENOSPC, "it needs %s of memory, and only %s of %s is free",
                         show_size(wanted).text, show_size(available).text,
                         store->limit < store->budget ? "the node's or the job's" : "--memory");
    if (least > store->limit)
        return error_set(err, -ENOMEM,
                         "dcpd may use %s of memory, and this node's ranks need at least %s; raise "
                         "--memory (DCPD_MEMORY)",
                         show_size(store->limit).text, show_size(least).text);
    /* Streaming beside the job's own earlier save would only compete with it for storage. */
    if (least > available || (wanted > available && holds_any(store, request->owner)))
        return -EAGAIN;
    return take(store, request, available - size_rings(request, available, wanted, least), err);
}

static void grant_waiting(struct staging_pool *store) {
    store->again = true;
    if (store->paused)
        return;
    store->paused++;
    while (store->again) {
        store->again = false;
        struct staging_request *request;
        TAILQ_FOREACH(request, &store->waiting, link) {
            struct error err;
            int r = try_grant(store, request, &err);
            if (r != -EAGAIN) {
                /* The answer may change the list in any way, so the search starts over. */
                staging_pool_cancel(store, request);
                request->answer(request, r < 0 ? &err : NULL);
                store->again = true;
                break;
            }
        }
    }
    store->paused--;
}

void staging_pool_pause(struct staging_pool *store) {
    store->paused++;
}

void staging_pool_resume(struct staging_pool *store) {
    if (--store->paused == 0)
        grant_waiting(store);
}

void staging_pool_request(struct staging_pool *store, struct staging_request *request) {
    request->waiting = true;
    request->measured_ms = 0;
    TAILQ_INSERT_TAIL(&store->waiting, request, link);
    grant_waiting(store);
}

void staging_pool_cancel(struct staging_pool *store, struct staging_request *request) {
    if (request->waiting)
        TAILQ_REMOVE(&store->waiting, request, link);
    request->waiting = false;
}

/* A layout that keeps growing must not leave a trail of staging buffers that are too small. */
static void drop_surplus(struct staging_pool *store, const struct staging_buffer *like) {
    struct staging_buffer *staging, *oldest = NULL;
    unsigned idle = 0;
    TAILQ_FOREACH(staging, &store->all, link)
        if (!staging->busy && staging->owner == like->owner && staging->rank == like->rank &&
            !idle++)
            oldest = staging;
    if (idle > IDLE_PER_RANK)
        destroy(oldest);
}

void staging_release(struct staging_buffer *staging, bool tainted) {
    struct staging_pool *store = staging->store;
    if (staging->aside) {
        destroy(staging);
        return;
    }
    staging->busy = staging->kept = false;
    staging->touched = true;
    store->busy -= staging->size;
    if (tainted || staging->spared) {
        destroy(staging);
    } else {
        TAILQ_REMOVE(&store->all, staging, link);
        TAILQ_INSERT_TAIL(&store->all, staging, link);
        drop_surplus(store, staging);
    }
    grant_waiting(store);
}

void staging_pool_disown(struct staging_pool *store, const void *owner, uint64_t linger_ms) {
    struct staging_buffer *staging;
    TAILQ_FOREACH(staging, &store->all, link) {
        if (staging->owner == owner) {
            staging->owner = NULL;
            staging->expires_ms = now_ms() + linger_ms;
        }
    }
}

void staging_pool_expire(struct staging_pool *store, uint64_t time_ms) {
    struct staging_buffer *staging, *next;
    TAILQ_FOREACH_SAFE(staging, &store->all, link, next)
        if (!staging->busy && !staging->owner && staging->expires_ms <= time_ms)
            destroy(staging);
}
