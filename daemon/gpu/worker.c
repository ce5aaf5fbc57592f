#include "daemon/gpu/worker.h"

#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "common/copy/mapping.h"
#include "common/copy/mover.h"
#include "daemon/gpu/imports.h"
#include "daemon/log.h"
#include "proto/frame.h"

enum {
    /* While one thread waits for its chunk, the other's is already queued behind it. */
    THREADS_PER_COPY = 2,
    MAX_THREADS = 256,
};

struct copy {
    struct worker *worker;
    uint64_t request, stream_size;
    bool to_image;
    struct imports imports;
    struct mover *mover;
    bool concluded; /* under the worker's mutex */
    TAILQ_ENTRY(copy) link;
};

struct worker {
    struct pool *pool;
    struct frame_reader reader;
    struct mappings mappings;
    TAILQ_HEAD(, copy) copies;
    pthread_mutex_t mutex; /* for sending, too */
};

static void tell(struct worker *worker, uint64_t request, uint64_t done, const struct error *err) {
    pthread_mutex_lock(&worker->mutex);
    struct error lost;
    if (frame_send_progress(WORKER_SOCKET, request, done, err, &lost) < 0)
        _exit(0);
    pthread_mutex_unlock(&worker->mutex);
}

/* The trainer may free its memory as soon as it hears the result, so the handles close first. */
static void conclude(void *context, const struct error *err) {
    struct copy *copy = context;
    if (!imports_close(&copy->imports)) {
        /* Only the end of the process now lets go of the trainer's memory for certain. */
        log_line("CUDA worker: %s; exiting", err ? err->message : "the driver has failed");
        _exit(1);
    }
    pthread_mutex_lock(&copy->worker->mutex);
    copy->concluded = true;
    pthread_mutex_unlock(&copy->worker->mutex);
    tell(copy->worker, copy->request, copy->stream_size, err);
}

static int copy_chunk(void *context, uint64_t begin, uint64_t end, uint8_t *image,
                      struct error *err) {
    const struct copy *copy = context;
    return gpu_copy(copy->imports.lanes.at, &copy->imports.regions, begin, end, image,
                    copy->to_image, err);
}

static void progress(void *context, uint64_t done) {
    const struct copy *copy = context;
    tell(copy->worker, copy->request, done, NULL);
}

/* Pinning can cost more than the copy, so it is done once. An unpinned image works, only slower. */
static void pin(struct mapping *mapping, CUcontext context) {
    struct error err;
    if (mapping->prepared || cuda_enter(context, &err) < 0)
        return;
    mapping->prepared = mapping->size;
    if (CUDA_CALL(&err, cuMemHostRegister, mapping->data, mapping->size,
                  CU_MEMHOSTREGISTER_PORTABLE) == 0)
        mapping->pinned_in = context;
    else
        log_line("CUDA worker: copying without pinned memory, since %s", err.message);
    cuda_leave();
}

static void forget(struct worker *worker, uint64_t image) {
    struct mapping *mapping = mappings_find(&worker->mappings, image);
    struct error err;
    if (mapping && mapping->pinned_in && cuda_enter(mapping->pinned_in, &err) == 0) {
        cuda.cuMemHostUnregister(mapping->data);
        cuda_leave();
    }
    mappings_drop(&worker->mappings, image);
}

static void start(struct worker *worker, uint64_t request, const Pb__Transfer *transfer) {
    static const struct mover_calls calls = {copy_chunk, progress, conclude};
    struct copy *copy = malloc(sizeof *copy);
    if (!copy)
        _exit(1);
    *copy = (struct copy){.worker = worker,
                          .request = request,
                          .stream_size = transfer->stream_size,
                          .to_image = transfer->to_image};
    TAILQ_INSERT_TAIL(&worker->copies, copy, link);
    struct error err;
    struct mapping *mapping;
    int descriptor = transfer->has_descriptor ? frame_take_descriptor(&worker->reader) : -1;
    if (mappings_get(&worker->mappings, transfer, descriptor, &mapping, &err) < 0 ||
        imports_open(&copy->imports, transfer, &err) < 0 ||
        mover_new(&copy->mover, transfer, mapping->data, worker->pool, THREADS_PER_COPY, &calls,
                  copy, &err) < 0) {
        conclude(copy, &err);
        return;
    }
    pin(mapping, copy->imports.lanes.at[0].context);
    mover_allow(copy->mover, transfer->limit);
}

static void cancel(struct copy *copy) {
    mover_free(copy->mover);
    copy->mover = NULL;
    struct error err;
    error_format(&err, -ECANCELED, 0, "the GPU copy was cancelled");
    if (!copy->concluded)
        conclude(copy, &err);
}

static void handle(struct worker *worker, const Pb__FromDaemon *message) {
    struct copy *copy, *next;
    TAILQ_FOREACH_SAFE(copy, &worker->copies, link, next) {
        pthread_mutex_lock(&worker->mutex);
        bool concluded = copy->concluded;
        pthread_mutex_unlock(&worker->mutex);
        if (concluded) {
            TAILQ_REMOVE(&worker->copies, copy, link);
            mover_free(copy->mover);
            free(copy);
        } else if (copy->request != message->request) {
            continue;
        } else if (message->body_case == PB__FROM_DAEMON__BODY_WINDOW) {
            mover_allow(copy->mover, message->window->limit);
        } else if (message->body_case == PB__FROM_DAEMON__BODY_CANCEL) {
            cancel(copy);
        }
    }
    if (message->body_case == PB__FROM_DAEMON__BODY_TRANSFER)
        start(worker, message->request, message->transfer);
    else if (message->body_case == PB__FROM_DAEMON__BODY_FORGET)
        forget(worker, message->forget->image);
}

int gpu_worker_main(void) {
    /* It may be stuck in the driver when the daemon dies, and must not go on writing to a GPU. A
     * signal to the whole process group is the daemon's to handle. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_NAME, "dcpd-cuda");
    signal(SIGTERM, SIG_IGN);
    signal(SIGINT, SIG_IGN);
    static struct worker worker = {.mutex = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&worker.copies);
    worker.pool = pool_new(MAX_THREADS);
    for (int r = worker.pool ? 0 : -ENOMEM; r >= 0 || r == -EAGAIN;) {
        poll(&(struct pollfd){WORKER_SOCKET, POLLIN, 0}, 1, -1);
        r = frame_receive(&worker.reader, WORKER_SOCKET);
        void *message;
        while (r >= 0 &&
               (r = frame_next(&worker.reader, &pb__from_daemon__descriptor, &message)) > 0) {
            handle(&worker, message);
            message_free(message);
        }
    }
    _exit(0);
}
