#include "daemon/gpu/worker.h"

#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/copy/mapping.h"
#include "common/copy/mover.h"
#include "common/cuda/pins.h"
#include "common/net/frame.h"
#include "daemon/gpu/trial.h"
#include "daemon/relay/service.h"
#include "daemon/service/log.h"

enum {
    MAX_THREADS = 256,
};

struct copy {
    struct worker *worker;
    struct task opening;
    Pb__FromDaemon *message;
    int socket;
    struct mapping *staging;             /* NULL if the transfer has none */
    VEC(struct mapping *) direct_copies; /* the staging buffer of each */
    struct imports imports;
    struct regions regions;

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
    pthread_mutex_t mutex, send_mutex;
    struct mappings mappings; /* the main thread's */
};

static void tell(const struct copy *copy, uint64_t done, const struct error *err) {
    Pb__Progress progress = PB__PROGRESS__INIT;
    Pb__Failure failure = err ? error_to_message(err) : (Pb__Failure){0};
    uint64_t request = copy->message->request;
    progress.done = done;
    struct error lost, unpinned;
    if (copy->staging && pin_failure(copy->staging, &unpinned) < 0)
        progress.pin_failure = to_binary(span_of(unpinned.message));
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

static void progress(void *copy, uint64_t done) {
    tell(copy, done, NULL);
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

static int check_cancelled(struct copy *copy, struct error *err) {
    pthread_mutex_lock(&copy->worker->mutex);
    int r = copy->cancelled ? cancelled(copy, err) : 0;
    pthread_mutex_unlock(&copy->worker->mutex);
    return r;
}

static int open_shards(struct copy *copy, struct error *err) {
    const Pb__Transfer *transfer = copy->message->transfer;
    struct imports *imports = &copy->imports;
    int r = imports_open_devices(imports, transfer->gpu, err);
    if (r == 0 && transfer->gpu->decline_if_slow)
        r = trial_run(imports, transfer, copy->socket, err);
    if (r == 0 && (r = imports_open_memory(imports, transfer->gpu, copy->socket, err)) == 0 &&
        (r = imports_check_probes(imports, transfer->gpu, err)) == 0)
        r = imports_find_regions(imports, transfer, &copy->regions, err);
    return r < 0 ? r : check_cancelled(copy, err);
}

/* Fills one track for each lane. */
static void make_tracks(struct copy *copy, struct gpu_copy work, struct mover_track *tracks) {
    for (uint32_t lane = 0; lane < copy->imports.lanes.count; lane++)
        tracks[lane] = gpu_lane_track(&copy->imports.lanes.at[lane], lane, work);
}

/* All of a snapshot's staging buffer is there from the start, so this needs no mover. */
static int copy_loan(struct copy *copy, const Pb__Transfer *direct_copy, struct mapping *staging,
                     struct error *err) {
    struct regions regions = {0};
    struct mover_track tracks[MAX_LANES];
    size_t count = copy->imports.lanes.count;
    int r = direct_copy->chunk_size && direct_copy->stream_size <= staging->size
                ? imports_find_regions(&copy->imports, direct_copy, &regions, err)
                : error_set(err, -EBADMSG, "a loan does not fit its image");
    make_tracks(copy, (struct gpu_copy){&regions, staging, false}, tracks);
    for (uint64_t at = 0; r == 0 && at < direct_copy->stream_size; at += direct_copy->chunk_size) {
        uint64_t end = MIN(at + direct_copy->chunk_size, direct_copy->stream_size);
        r = check_cancelled(copy, err);
        for (size_t i = 0; r == 0 && i < count; i++)
            r = tracks[i].copy(tracks[i].context, at, end, staging->data + at, err);
    }
    for (size_t i = 0; r == 0 && i < count; i++)
        r = tracks[i].drain(tracks[i].context, err);
    regions_free(&regions);
    return r;
}

static int start_stream(struct copy *copy, struct error *err) {
    static const struct mover_calls calls = {progress, conclude};
    struct worker *worker = copy->worker;
    const Pb__Transfer *transfer = copy->message->transfer;
    const struct gpu_lane *first = copy->imports.lanes.at;
    struct mover_track tracks[MAX_LANES];
    pin_in_background(copy->staging, transfer->ring_size, first->context, first->device,
                      worker->pool);
    make_tracks(copy, (struct gpu_copy){&copy->regions, copy->staging, transfer->to_staging},
                tracks);
    pthread_mutex_lock(&worker->mutex);
    int r = copy->cancelled ? cancelled(copy, err)
                            : mover_new(&copy->mover, transfer, copy->staging->data, worker->pool,
                                        tracks, copy->imports.lanes.count, &calls, copy, err);
    if (r == 0)
        mover_allow(copy->mover, copy->limit);
    pthread_mutex_unlock(&worker->mutex);
    return r;
}

/* On a thread of its own, so that all of a node's GPUs get their contexts and imports at once. */
static void open_and_start(struct task *task) {
    struct copy *copy = CONTAINER_OF(task, struct copy, opening);
    const Pb__Transfer *transfer = copy->message->transfer;
    struct error err;
    int r = open_shards(copy, &err);
    if (r == 0) {
        copy->imports.keeps_contexts = true;
        tell(copy, 0, NULL);
    }
    for (size_t i = 0; r == 0 && i < transfer->n_direct_copies; i++)
        r = copy_loan(copy, transfer->direct_copies[i], copy->direct_copies.at[i], &err);
    if (r < 0 || !copy->staging || (r = start_stream(copy, &err)) < 0)
        conclude(copy, r < 0 ? &err : NULL);
}

static int map_images(struct worker *worker, struct copy *copy, struct error *err) {
    const Pb__Transfer *transfer = copy->message->transfer;
    struct mapping *mapping;
    int descriptor = transfer->has_descriptor ? frame_take_descriptor(&worker->reader) : -1;
    if (transfer->staging_id) {
        if (mappings_get(&worker->mappings, transfer->staging_id, transfer->staging_size,
                         descriptor, &mapping, err) < 0)
            return error_code(err);
        copy->staging = mapping_ref(mapping);
    }
    if (!vec_reserve(&copy->direct_copies, transfer->n_direct_copies))
        return error_memory(err);
    for (size_t i = 0; i < transfer->n_direct_copies; i++) {
        if (!(mapping = mappings_find(&worker->mappings, transfer->direct_copies[i]->staging_id)))
            return error_set(err, -ENOMEM, "the CUDA worker could not map a snapshot");
        copy->direct_copies.at[copy->direct_copies.count++] = mapping_ref(mapping);
    }
    return 0;
}

/* Whatever fails here is tried again, and reported, by the transfer that needs it. */
static void take_staging(struct worker *worker, const Pb__StagingBuffer *staging) {
    struct error ignored;
    struct mapping *mapping;
    CUdevice device = 0;
    CUcontext context;
    int descriptor = staging->has_descriptor ? frame_take_descriptor(&worker->reader) : -1;
    if (mappings_get(&worker->mappings, staging->id, staging->size, descriptor, &mapping,
                     &ignored) == 0 &&
        staging->preparation == PB__STAGING_BUFFER__PREPARATION__PIN && cuda_load(&ignored) == 0 &&
        cuda_find_device(from_binary(staging->gpu), &device, &ignored) == 0 &&
        cuda_has_context(device) && cuda_primary_context(device, &context, &ignored) == 0)
        pin_in_background(mapping, mapping->size, context, device, worker->pool);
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
    int r = map_images(worker, copy, &err);
    if ((copy->recalled = is_recalled(copy)))
        r = cancelled(copy, &err);
    if (r == 0)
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
    mapping_unref(copy->staging);
    for (size_t i = 0; i < copy->direct_copies.count; i++)
        mapping_unref(copy->direct_copies.at[i]);
    vec_free(&copy->direct_copies);
    regions_free(&copy->regions);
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
    if (message->body_case == PB__FROM_DAEMON__BODY_DROP_BUFFER) {
        mappings_drop(&worker->mappings, message->drop_buffer->staging_id);
    } else if (message->body_case == PB__FROM_DAEMON__BODY_STAGING_BUFFER) {
        take_staging(worker, message->staging_buffer);
    } else if (message->body_case == PB__FROM_DAEMON__BODY_PASSED_SOCKET) {
        int socket = frame_take_descriptor(&worker->reader);
        if (message->passed_socket->for_relay)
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
                                   .send_mutex = PTHREAD_MUTEX_INITIALIZER};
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
