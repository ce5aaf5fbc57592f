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

static void grant_waiting(struct images *store);

void images_init(struct images *store, struct workers *workers, uint64_t budget,
                 const struct image_calls *calls, void *context) {
    *store = (struct images){
        .workers = workers, .budget = budget, .limit = budget, .calls = calls, .context = context};
    TAILQ_INIT(&store->all);
    TAILQ_INIT(&store->waiting);
}

/* Takes the descriptor. */
static int wrap(struct images *store, int descriptor, bool aside, struct image **out,
                struct error *err) {
    struct image *image = malloc(sizeof *image);
    struct stat status = {0};
    void *data = MAP_FAILED;
    if (image && fstat(descriptor, &status) == 0)
        data = image_map(descriptor, (size_t)status.st_size);
    uint64_t size = (uint64_t)status.st_size;
    if (data == MAP_FAILED) {
        int r = error_system(err, -errno, "mapping an image of %s", show_size(size).text);
        close(descriptor);
        free(image);
        return r;
    }
    *image = (struct image){.id = ++store->next_id,
                            .size = size,
                            .descriptor = descriptor,
                            .data = data,
                            .inode = status.st_ino,
                            .store = store,
                            .aside = aside};
    if (!aside) {
        store->held += size;
        TAILQ_INSERT_TAIL(&store->all, image, link);
    }
    *out = image;
    return 0;
}

static int create(struct images *store, uint64_t size, bool aside, struct image **out,
                  struct error *err) {
    int descriptor =
        memfd_create(aside ? "dcpd-manifest" : "dcpd-image", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    /* Sealed, since a client that shrank it would kill the daemon with SIGBUS. */
    if (descriptor >= 0 && ftruncate(descriptor, (off_t)size) == 0 &&
        fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        return wrap(store, descriptor, aside, out, err);
    int r = error_system(err, -errno, "creating an image of %s", show_size(size).text);
    if (descriptor >= 0)
        close(descriptor);
    return r;
}

int image_new_aside(struct images *store, uint64_t size, struct image **out, struct error *err) {
    return create(store, size, true, out, err);
}

int image_adopt(struct images *store, int descriptor, uint32_t rank, bool aside, struct image **out,
                struct error *err) {
    int r = wrap(store, descriptor, aside, out, err);
    if (r != 0 || aside)
        return r;
    struct image *image = *out;
    image->rank = rank;
    image->busy = image->kept = image->touched = true;
    store->busy += image->size;
    store->limit = MIN(MAX(store->limit, store->held), store->budget);
    if (store->busy <= store->budget)
        return 0;
    image_release(image, true);
    return error_set(err, -ENOMEM, "it does not fit into --memory");
}

static void free_pages(struct work *work) {
    struct image *image = CONTAINER_OF(work, struct image, work);
    munmap(image->data, image->size);
    /* Frees the memory even while a stopped client still has it mapped. */
    if (!image->spared)
        fallocate(image->descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
                  (off_t)image->size);
    close(image->descriptor);
}

static void destroyed(struct work *work) {
    struct image *image = CONTAINER_OF(work, struct image, work);
    struct images *store = image->store;
    store->held -= image->aside ? 0 : image->size;
    vec_free(&image->borrowers);
    free(image);
    grant_waiting(store);
}

/* Its bytes count as held until they are really free. */
static void destroy(struct image *image) {
    struct images *store = image->store;
    if (!image->aside) {
        TAILQ_REMOVE(&store->all, image, link);
        store->calls->forget(store->context, image->id);
    }
    image->work = (struct work){.run = free_pages, .done = destroyed};
    work_submit(store->workers, &image->work);
}

struct lease lease_of(struct image *image, uint64_t stream_size) {
    return (struct lease){.image = image, .ring_size = stream_size, .chunk_size = CHUNK_MAX};
}

static uint64_t least_ring(const struct image_request *request, const struct lease *lease) {
    return MIN(lease->wanted, RING_CHUNKS * request->unit);
}

/* Shares out `available` bytes, in proportion if they are too few. Returns the bytes used. */
static uint64_t size_rings(const struct image_request *request, uint64_t available, uint64_t wanted,
                           uint64_t least) {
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

void image_lend(struct image *image, pid_t pid) {
    for (size_t i = 0; i < image->borrowers.count; i++)
        if (image->borrowers.at[i] == pid)
            return;
    for (size_t i = image->borrowers.count; i--;)
        if (has_exited(image->borrowers.at[i]))
            image->borrowers.at[i] = image->borrowers.at[--image->borrowers.count];
    image->untracked |= !vec_push(&image->borrowers, pid);
}

/* A mapping cannot be taken back, and a stray write through it would damage another job's bytes.
 * A process of another PID namespace is taken to have ended with its job. */
static bool may_pass_to(const struct image *image, const void *owner) {
    for (size_t i = 0; i < image->borrowers.count; i++) {
        pid_t pid = image->borrowers.at[i];
        if (pid ? !image->store->calls->has_process(owner, pid) && !has_exited(pid)
                : image->owner && image->owner != owner)
            return false;
    }
    return !image->untracked;
}

/* The closest fit, from among those that this rank has mapped already if there are any. */
static struct image *find_idle(const struct images *store, const struct image_request *request,
                               const struct lease *lease, uint64_t slack) {
    struct image *image, *best = NULL;
    bool best_is_own = false;
    if (!request->brief)
        slack = MIN(slack, lease->ring_size);
    TAILQ_FOREACH(image, &store->all, link) {
        if (image->busy || image->chosen || image->size < lease->ring_size ||
            image->size - lease->ring_size > slack)
            continue;
        bool own = image->owner == request->owner && image->rank == lease->rank;
        /* Taking one from a running rank would only move the cost of a new image to that rank. */
        if ((!own && image->owner && !request->brief) || !may_pass_to(image, request->owner))
            continue;
        if (!best || own > best_is_own || (own == best_is_own && image->size <= best->size)) {
            best = image;
            best_is_own = own;
        }
    }
    return best;
}

/* Whether `fresh` more bytes fit now. If not, they will once the images dropped here are gone. */
static bool make_room(struct images *store, uint64_t fresh) {
    struct image *image, *next;
    uint64_t staying = 0;
    TAILQ_FOREACH(image, &store->all, link)
        staying += image->size;
    TAILQ_FOREACH_SAFE(image, &store->all, link, next) {
        if (staying + fresh > store->limit && !image->busy && !image->chosen) {
            staying -= image->size;
            destroy(image);
        }
    }
    return store->held + fresh <= store->limit;
}

static bool holds_any(const struct images *store, const void *owner) {
    const struct image *image;
    TAILQ_FOREACH(image, &store->all, link)
        if (image->busy && !image->kept && image->owner == owner)
            return true;
    return false;
}

static int take(struct images *store, struct image_request *request, uint64_t slack,
                struct error *err) {
    uint64_t fresh = 0;
    for (size_t i = 0; i < request->count; i++) {
        struct lease *lease = &request->leases[i];
        lease->image = lease->ring_size ? find_idle(store, request, lease, slack) : NULL;
        if (lease->image) {
            lease->image->chosen = true;
            slack -= lease->image->size - lease->ring_size;
        } else {
            fresh += lease->ring_size;
        }
    }
    int r = make_room(store, fresh) ? 0 : -EAGAIN;
    for (size_t i = 0; r == 0 && i < request->count; i++)
        if (request->leases[i].ring_size && !request->leases[i].image)
            r = create(store, request->leases[i].ring_size, false, &request->leases[i].image, err);
    for (size_t i = 0; i < request->count; i++) {
        struct image *image = request->leases[i].image;
        if (!image)
            continue;
        image->chosen = false;
        if (r < 0) {
            request->leases[i].image = NULL;
            continue;
        }
        /* A brief use leaves an image with the rank that saves through it. */
        if (!request->brief || image->owner != request->owner)
            image->rank = request->leases[i].rank;
        image->owner = request->owner;
        image->busy = true;
        store->busy += image->size;
    }
    return r;
}

/* A job whose storage hangs, or whose rank stops in its copy, keeps its images. Enough stays free
 * for other jobs to stream through. */
static uint64_t reserve_of(const struct images *store) {
    return MIN(store->limit / 16, RESERVE_MAX);
}

static uint64_t available_to(const struct images *store, const struct image_request *request,
                             uint64_t wanted, uint64_t least) {
    uint64_t unused = store->limit - store->busy;
    if (request->whole || (request->lasting && wanted <= unused))
        return unused;
    if (holds_any(store, request->owner))
        return unused - MIN(unused, reserve_of(store));
    return MAX(unused - MIN(unused / 2, reserve_of(store)), MIN(least, unused));
}

void images_measure(struct images *store, const void *owner) {
    /* Pages that have yet to be touched are promised, but the system still counts them as free. */
    uint64_t untouched = 0;
    const struct image *image;
    TAILQ_FOREACH(image, &store->all, link) {
        struct stat status;
        if (fstat(image->descriptor, &status) == 0)
            untouched += image->size - MIN(image->size, (uint64_t)status.st_blocks * 512);
    }
    int64_t spare = store->calls->memory_to_spare(owner) - (int64_t)untouched;
    uint64_t possible = store->held + (uint64_t)MAX(spare, 0);
    store->limit = MIN(MAX(possible, store->busy + STREAMING_MIN), store->budget);
}

/* A snapshot that a resume has loaded is still the earlier attempt's, or nobody's. */
static bool will_serve(const struct image *image, const void *owner, const struct lease *lease) {
    return image->rank == lease->rank && image->size >= lease->wanted &&
           image->size - lease->wanted <= lease->wanted &&
           (image->owner == owner || (!image->owner && may_pass_to(image, owner)));
}

void images_provide(struct images *store, const void *owner, const struct lease *lease,
                    unsigned count, void (*visit)(void *context, struct image *image),
                    void *context) {
    struct image *image;
    TAILQ_FOREACH(image, &store->all, link) {
        if (count && will_serve(image, owner, lease)) {
            image->owner = owner;
            visit(context, image);
            count--;
        }
    }
    struct error ignored;
    for (; count && store->held + lease->wanted + reserve_of(store) <= store->limit &&
           create(store, lease->wanted, false, &image, &ignored) == 0;
         count--) {
        image->owner = owner;
        image->rank = lease->rank;
        image->touched = true;
        visit(context, image);
    }
}

static bool fits_idle_images(const struct images *store, const struct image_request *request) {
    bool fits = true;
    for (size_t i = 0; fits && i < request->count; i++) {
        struct lease whole = request->leases[i];
        whole.ring_size = whole.wanted;
        struct image *idle = whole.wanted ? find_idle(store, request, &whole, UINT64_MAX) : NULL;
        if (idle)
            idle->chosen = true;
        fits = idle || !whole.wanted;
    }
    struct image *image;
    TAILQ_FOREACH(image, &store->all, link)
        image->chosen = false;
    return fits;
}

/* Returns 0, -EAGAIN to wait, or an error. */
static int try_grant(struct images *store, struct image_request *request, struct error *err) {
    uint64_t wanted = 0, least = 0;
    for (size_t i = 0; i < request->count; i++) {
        wanted += request->leases[i].wanted;
        least += least_ring(request, &request->leases[i]);
    }
    /* A steady save reuses its images, and does not pay for measuring. */
    if ((wanted > available_to(store, request, wanted, least) ||
         !fits_idle_images(store, request)) &&
        (!request->measured_ms || now_ms() - request->measured_ms >= MEASURE_AGAIN_MS)) {
        images_measure(store, request->owner);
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

static void grant_waiting(struct images *store) {
    store->again = true;
    if (store->paused)
        return;
    store->paused++;
    while (store->again) {
        store->again = false;
        struct image_request *request;
        TAILQ_FOREACH(request, &store->waiting, link) {
            struct error err;
            int r = try_grant(store, request, &err);
            if (r != -EAGAIN) {
                /* The answer may change the list in any way, so the search starts over. */
                images_cancel(store, request);
                request->answer(request, r < 0 ? &err : NULL);
                store->again = true;
                break;
            }
        }
    }
    store->paused--;
}

void images_pause(struct images *store) {
    store->paused++;
}

void images_resume(struct images *store) {
    if (--store->paused == 0)
        grant_waiting(store);
}

void images_request(struct images *store, struct image_request *request) {
    request->waiting = true;
    request->measured_ms = 0;
    TAILQ_INSERT_TAIL(&store->waiting, request, link);
    grant_waiting(store);
}

void images_cancel(struct images *store, struct image_request *request) {
    if (request->waiting)
        TAILQ_REMOVE(&store->waiting, request, link);
    request->waiting = false;
}

/* A layout that keeps growing must not leave a trail of images that are too small. */
static void drop_surplus(struct images *store, const struct image *like) {
    struct image *image, *oldest = NULL;
    unsigned idle = 0;
    TAILQ_FOREACH(image, &store->all, link)
        if (!image->busy && image->owner == like->owner && image->rank == like->rank && !idle++)
            oldest = image;
    if (idle > IDLE_PER_RANK)
        destroy(oldest);
}

void image_release(struct image *image, bool tainted) {
    struct images *store = image->store;
    if (image->aside) {
        destroy(image);
        return;
    }
    image->busy = image->kept = false;
    image->touched = true;
    store->busy -= image->size;
    if (tainted || image->spared) {
        destroy(image);
    } else {
        TAILQ_REMOVE(&store->all, image, link);
        TAILQ_INSERT_TAIL(&store->all, image, link);
        drop_surplus(store, image);
    }
    grant_waiting(store);
}

void images_disown(struct images *store, const void *owner, uint64_t linger_ms) {
    struct image *image;
    TAILQ_FOREACH(image, &store->all, link) {
        if (image->owner == owner) {
            image->owner = NULL;
            image->expires_ms = now_ms() + linger_ms;
        }
    }
}

void images_expire(struct images *store, uint64_t time_ms) {
    struct image *image, *next;
    TAILQ_FOREACH_SAFE(image, &store->all, link, next)
        if (!image->busy && !image->owner && image->expires_ms <= time_ms)
            destroy(image);
}
