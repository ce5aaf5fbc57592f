#include "common/cuda/pins.h"

#include "common/base/machine.h"
#include "common/base/numa.h"

/* Allocating a piece's pages takes ten times as long as pinning them, and needs no lock. */
enum {
    PINNING_THREADS = 4
};

enum piece_state {
    PIECE_UNPINNED,
    PIECE_PINNING,
    PIECE_PINNED,
    PIECE_FAILED,
};

struct pinning_thread {
    struct task task;
    struct mapping *mapping; /* NULL while it is not running */
};

struct pins {
    CUcontext context;
    CUdevice device;
    size_t wanted; /* how many pieces are to be pinned */
    struct error failure;
    struct pinning_thread threads[PINNING_THREADS];
    enum piece_state pieces[];
};

/* Guards the pins of all mappings. It is never held during a call of the driver. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static void unpin(struct mapping *mapping) {
    struct pins *pins = mapping->pins;
    struct error ignored;
    if (cuda_enter(pins->context, &ignored) == 0) {
        for (size_t piece = 0; piece < pins->wanted; piece++)
            if (pins->pieces[piece] == PIECE_PINNED)
                cuda.cuMemHostUnregister(mapping->data + piece * PIN_PIECE);
        cuda_leave();
    }
    free(pins);
}

static int pin_range(const struct pins *pins, uint8_t *data, size_t size, struct error *err) {
    int node, r = cuda_enter(pins->context, err);
    if (r < 0)
        return r;
    if (cuda.cuDeviceGetAttribute(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, pins->device))
        node = -1;
    struct numa_placement placement;
    numa_place_begin(&placement, data, size, node);
    staging_populate(data, size);
    r = CUDA_CALL(err, cuMemHostRegister, data, size, CU_MEMHOSTREGISTER_PORTABLE);
    numa_place_end(&placement);
    cuda_leave();
    return r;
}

/* Entered and left with the mutex held. */
static void pin_piece(struct mapping *mapping, size_t piece) {
    struct pins *pins = mapping->pins;
    uint64_t offset = piece * PIN_PIECE;
    struct error err;
    pins->pieces[piece] = PIECE_PINNING;
    pthread_mutex_unlock(&mutex);
    int r = pin_range(pins, mapping->data + offset, MIN(PIN_PIECE, mapping->size - offset), &err);
    pthread_mutex_lock(&mutex);
    pins->pieces[piece] = r < 0 ? PIECE_FAILED : PIECE_PINNED;
    if (r < 0 && !pins->failure.code)
        pins->failure = err;
    pthread_cond_broadcast(&changed);
}

static void pin_pieces_in_turn(struct task *task) {
    struct pinning_thread *thread = CONTAINER_OF(task, struct pinning_thread, task);
    struct mapping *mapping = thread->mapping;
    pthread_mutex_lock(&mutex);
    for (size_t piece = 0; !mapping->dropped && piece < mapping->pins->wanted; piece++)
        if (mapping->pins->pieces[piece] == PIECE_UNPINNED)
            pin_piece(mapping, piece);
    thread->mapping = NULL;
    pthread_mutex_unlock(&mutex);
    mapping_unref(mapping);
}

/* Raises the number of pieces to pin, and returns by how many. The mutex is held. */
static size_t want(struct mapping *mapping, uint64_t size, CUcontext context, CUdevice device) {
    size_t count = divide_up(mapping->size, PIN_PIECE);
    if (!mapping->pins) {
        if (!(mapping->pins = calloc(1, sizeof(struct pins) + count * sizeof(enum piece_state))))
            return 0;
        mapping->pins->context = context;
        mapping->pins->device = device;
        mapping->unpin = unpin;
    }
    size_t before = mapping->pins->wanted;
    mapping->pins->wanted = MAX(before, MIN(divide_up(size, PIN_PIECE), count));
    return mapping->pins->wanted - before;
}

void pin_in_background(struct mapping *mapping, uint64_t size, CUcontext context, CUdevice device,
                       struct pool *pool) {
    pthread_mutex_lock(&mutex);
    size_t more = want(mapping, size, context, device);
    for (size_t i = 0; i < MIN(more, PINNING_THREADS); i++) {
        struct pinning_thread *thread = &mapping->pins->threads[i];
        if (!thread->mapping) {
            *thread = (struct pinning_thread){{.run = pin_pieces_in_turn}, mapping_ref(mapping)};
            pool_submit(pool, &thread->task);
        }
    }
    pthread_mutex_unlock(&mutex);
}

void pin_await(struct mapping *mapping, uint64_t offset) {
    size_t piece = offset / PIN_PIECE;
    pthread_mutex_lock(&mutex);
    if (mapping->pins && piece < mapping->pins->wanted) {
        if (mapping->pins->pieces[piece] == PIECE_UNPINNED)
            pin_piece(mapping, piece);
        while (mapping->pins->pieces[piece] == PIECE_PINNING)
            pthread_cond_wait(&changed, &mutex);
    }
    pthread_mutex_unlock(&mutex);
}

int pin_failure(struct mapping *mapping, struct error *err) {
    pthread_mutex_lock(&mutex);
    int r =
        mapping->pins && mapping->pins->failure.code ? error_copy(err, &mapping->pins->failure) : 0;
    pthread_mutex_unlock(&mutex);
    return r;
}

int pin_now(struct mapping *mapping, CUcontext context, CUdevice device, struct error *err) {
    pthread_mutex_lock(&mutex);
    want(mapping, mapping->size, context, device);
    bool noted = mapping->pins;
    pthread_mutex_unlock(&mutex);
    for (uint64_t offset = 0; offset < mapping->size; offset += PIN_PIECE)
        pin_await(mapping, offset);
    return noted ? pin_failure(mapping, err) : error_memory(err);
}
