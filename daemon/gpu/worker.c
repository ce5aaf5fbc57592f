#include "daemon/gpu/worker.h"

#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/copy/mapping.h"
#include "common/copy/mover.h"
#include "daemon/gpu/imports.h"
#include "daemon/relay/service.h"
#include "daemon/service/log.h"
#include "proto/frame.h"

enum {
    /* While one thread waits for its chunk, the other's is already queued behind it. */
    THREADS_PER_COPY = 2,
    MAX_THREADS = 256,
};

struct copy {
    struct worker *worker;
    struct task opening;
    Pb__FromDaemon *message;
    int socket;
    uint8_t *image;
    struct imports imports;

    /* Under the worker's mutex. */
    struct mover *mover; /* once it is open */
    uint64_t limit;
    bool cancelled, recalled, concluded; /* recalled: by the trainer, and so cancelled too */
    TAILQ_ENTRY(copy) link;
};

struct worker {
    struct pool *pool;
    struct frame_reader reader;
    int enclosed; /* the socket for the next transfer, or -1 */
    TAILQ_HEAD(, copy) copies;
    pthread_mutex_t mutex, send_mutex, mappings_mutex;
    struct mappings mappings;
};

static void tell(const struct copy *copy, uint64_t done, const struct error *err) {
    Pb__Progress progress = PB__PROGRESS__INIT;
    Pb__Failure failure = err ? error_to_message(err) : (Pb__Failure){0};
    uint64_t request = copy->message->request;
    progress.done = done;
    struct error lost;
    pthread_mutex_lock(&copy->worker->send_mutex);
    if (frame_send(WORKER_SOCKET,
                   err ? TO_DAEMON(request, FAILURE, failure, &failure)
                       : TO_DAEMON(request, PROGRESS, progress, &progress),
                   -1, &lost) < 0)
        _exit(0);
    pthread_mutex_unlock(&copy->worker->send_mutex);
}

/* The trainer may free its memory as soon as it hears the result, so the handles close first. */
static void conclude(void *context, const struct error *err) {
    struct copy *copy = context;
    if (!imports_close(&copy->imports)) {
        /* Only the end of the process now lets go of the trainer's memory for certain. */
        log_line(LOG_ERR, "CUDA worker: %s; exiting", err ? err->message : "the driver has failed");
        _exit(1);
    }
    struct worker *worker = copy->worker;
    pthread_mutex_lock(&worker->mutex);
    copy->concluded = true;
    if (copy->socket >= 0)
        shutdown(copy->socket, SHUT_RDWR);
    tell(copy, copy->message->transfer->stream_size, err);
    pthread_mutex_unlock(&worker->mutex);
}

static int copy_chunk(void *context, uint64_t begin, uint64_t end, uint8_t *image,
                      struct error *err) {
    const struct copy *copy = context;
    return gpu_copy(copy->imports.lanes.at, &copy->imports.regions, begin, end, image,
                    copy->message->transfer->to_image, err);
}

static void progress(void *copy, uint64_t done) {
    tell(copy, done, NULL);
}

static void pin(const struct copy *copy) {
    struct worker *worker = copy->worker;
    struct error err;
    pthread_mutex_lock(&worker->mappings_mutex);
    struct mapping *mapping = mappings_find(&worker->mappings, copy->message->transfer->image);
    if (mapping && gpu_pin(mapping, copy->imports.lanes.at, &err) < 0)
        log_line(LOG_WARNING, "CUDA worker: copying without pinned memory, since %s", err.message);
    pthread_mutex_unlock(&worker->mappings_mutex);
}

static bool is_recalled(const struct copy *copy) {
    return poll(&(struct pollfd){copy->socket, POLLRDHUP, 0}, 1, 0) > 0;
}

static int cancelled(const struct copy *copy, struct error *err) {
    if (copy->recalled)
        return error_set(err, -ECONNRESET,
                         "it exited or gave up during the copy of its GPU shards");
    return error_set(err, -ECANCELED, "the GPU copy was cancelled");
}

/* On a thread of its own, so that all of a node's GPUs get their contexts and imports at once. */
static void open_and_start(struct task *task) {
    static const struct mover_calls calls = {copy_chunk, progress, conclude};
    struct copy *copy = CONTAINER_OF(task, struct copy, opening);
    struct worker *worker = copy->worker;
    const Pb__Transfer *transfer = copy->message->transfer;
    struct error err;
    int r = imports_open(&copy->imports, transfer, copy->socket, &err);
    if (r == 0)
        pin(copy);

    pthread_mutex_lock(&worker->mutex);
    if (r == 0)
        r = copy->cancelled ? cancelled(copy, &err)
                            : mover_new(&copy->mover, transfer, copy->image, worker->pool,
                                        THREADS_PER_COPY, &calls, copy, &err);
    if (r == 0) {
        tell(copy, 0, NULL);
        mover_allow(copy->mover, copy->limit);
    }
    pthread_mutex_unlock(&worker->mutex);
    if (r < 0)
        conclude(copy, &err);
}

/* Takes the message. */
static void start(struct worker *worker, Pb__FromDaemon *message) {
    struct copy *copy = malloc(sizeof *copy);
    if (!copy)
        _exit(1);
    *copy = (struct copy){.worker = worker,
                          .opening.run = open_and_start,
                          .message = message,
                          .socket = worker->enclosed,
                          .limit = message->transfer->limit};
    worker->enclosed = -1;
    TAILQ_INSERT_TAIL(&worker->copies, copy, link);

    struct error err;
    struct mapping *mapping;
    int descriptor =
        message->transfer->has_descriptor ? frame_take_descriptor(&worker->reader) : -1;
    pthread_mutex_lock(&worker->mappings_mutex);
    if (mappings_get(&worker->mappings, message->transfer, descriptor, &mapping, &err) == 0)
        copy->image = mapping->data;
    pthread_mutex_unlock(&worker->mappings_mutex);
    if ((copy->recalled = is_recalled(copy)))
        (void)cancelled(copy, &err);
    if (copy->image && !copy->recalled)
        pool_submit(worker->pool, &copy->opening);
    else
        conclude(copy, &err);
}

/* Obeys the message if there is one for this copy, and frees a copy that is over. */
static void attend(struct worker *worker, struct copy *copy, const Pb__FromDaemon *message) {
    bool own = message && copy->message->request == message->request;
    pthread_mutex_lock(&worker->mutex);
    copy->recalled |= !message && !copy->cancelled && is_recalled(copy);
    if (own && message->body_case == PB__FROM_DAEMON__BODY_WINDOW) {
        copy->limit = message->window->limit;
        if (copy->mover)
            mover_allow(copy->mover, copy->limit);
    }
    copy->cancelled |=
        copy->recalled || (own && message->body_case == PB__FROM_DAEMON__BODY_CANCEL);
    /* It may be waiting for a descriptor from a trainer that has stopped. */
    if (copy->cancelled && copy->socket >= 0)
        shutdown(copy->socket, SHUT_RD);
    bool ending = copy->concluded || (copy->cancelled && copy->mover);
    pthread_mutex_unlock(&worker->mutex);
    if (!ending)
        return;

    mover_free(copy->mover);
    struct error err;
    if (!copy->concluded) {
        (void)cancelled(copy, &err);
        conclude(copy, &err);
    }
    TAILQ_REMOVE(&worker->copies, copy, link);
    if (copy->socket >= 0)
        close(copy->socket);
    message_free(copy->message);
    free(copy);
}

/* Takes the message. */
static void handle(struct worker *worker, Pb__FromDaemon *message) {
    struct copy *copy, *next;
    TAILQ_FOREACH_SAFE(copy, &worker->copies, link, next)
        attend(worker, copy, message);
    if (message->body_case == PB__FROM_DAEMON__BODY_TRANSFER) {
        start(worker, message);
        return;
    }
    if (message->body_case == PB__FROM_DAEMON__BODY_FORGET) {
        pthread_mutex_lock(&worker->mappings_mutex);
        mappings_drop(&worker->mappings, message->forget->image);
        pthread_mutex_unlock(&worker->mappings_mutex);
    } else if (message->body_case == PB__FROM_DAEMON__BODY_ENCLOSURE) {
        int socket = frame_take_descriptor(&worker->reader);
        if (message->enclosure->for_relay)
            relay_service_start(socket);
        else
            worker->enclosed = socket;
    }
    message_free(message);
}

/* Until the daemon has sent something, or a trainer wants its memory back. */
static void wait_for_news(struct worker *worker) {
    VEC(struct pollfd) sockets = {0};
    bool ok = vec_push(&sockets, (struct pollfd){WORKER_SOCKET, POLLIN, 0});
    struct copy *copy, *next;
    TAILQ_FOREACH(copy, &worker->copies, link)
        ok = ok &&
             (copy->cancelled || vec_push(&sockets, (struct pollfd){copy->socket, POLLRDHUP, 0}));
    if (!ok)
        _exit(1);
    poll(sockets.at, sockets.count, -1);
    vec_free(&sockets);
    TAILQ_FOREACH_SAFE(copy, &worker->copies, link, next)
        attend(worker, copy, NULL);
}

int gpu_worker_main(void) {
    /* It may be stuck in the driver when the daemon dies, and must not go on writing to a GPU. A
     * signal to the whole process group is the daemon's to handle. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_NAME, "dcpd-cuda");
    signal(SIGTERM, SIG_IGN);
    signal(SIGINT, SIG_IGN);
    /* It would override the setting on which every deadline for NCCL rests. */
    unsetenv("NCCL_COMM_BLOCKING");
    static struct worker worker = {.enclosed = -1,
                                   .mutex = PTHREAD_MUTEX_INITIALIZER,
                                   .send_mutex = PTHREAD_MUTEX_INITIALIZER,
                                   .mappings_mutex = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&worker.copies);
    worker.pool = pool_new(MAX_THREADS);
    for (int r = worker.pool ? 0 : -ENOMEM; r >= 0 || r == -EAGAIN;) {
        wait_for_news(&worker);
        r = frame_receive(&worker.reader, WORKER_SOCKET);
        void *message;
        while (r >= 0 &&
               (r = frame_next(&worker.reader, &pb__from_daemon__descriptor, &message)) > 0)
            handle(&worker, message);
    }
    _exit(0);
}
