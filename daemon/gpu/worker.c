#include "daemon/gpu/worker.h"

#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/copy/copier.h"
#include "common/copy/mapping.h"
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
    VEC(struct mapping *) direct_copies; /* the snapshot buffer of each direct copy */
    struct imports imports;
    struct regions regions;

    /* The worker's mutex guards the remaining fields. */
    struct copier *copier; /* NULL until the shards are open */
    uint64_t limit;
    bool cancelled, revoked, finished; /* `revoked` is by the trainer, and implies `cancelled` */
    TAILQ_ENTRY(copy) link;
};

struct worker {
    struct pool *pool;
    struct frame_reader reader;
    int next_socket; /* the GPU fd channel of the next transfer, or -1 */
    TAILQ_HEAD(, copy) copies;
    pthread_mutex_t mutex, send_mutex;
    struct mappings mappings; /* only the main thread uses these */
};

static void send_report(const struct copy *copy, uint64_t done, const struct error *err) {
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
static void finish_copy(void *context, const struct error *err) {
    struct copy *copy = context;
    if (!imports_close(&copy->imports)) {
        /* Now only the end of this process releases the trainer's memory for certain. */
        log_line(LOG_ERR, "CUDA worker: %s; exiting", err ? err->message : "the driver has failed");
        _exit(1);
    }
    struct worker *worker = copy->worker;
    pthread_mutex_lock(&worker->mutex);
    copy->finished = true;
    if (copy->socket >= 0)
        shutdown(copy->socket, SHUT_RDWR);
    send_report(copy, copy->message->transfer->stream_size, err);
    pthread_mutex_unlock(&worker->mutex);
}

static void progress(void *copy, uint64_t done) {
    send_report(copy, done, NULL);
}

static bool is_revoked(const struct copy *copy) {
    return poll(&(struct pollfd){copy->socket, POLLRDHUP, 0}, 1, 0) > 0;
}

static int cancelled(const struct copy *copy, struct error *err) {
    if (copy->revoked)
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

/* Fills in one backend for each queue. */
static void make_backends(struct copy *copy, struct gpu_copy work, struct copy_backend *backends) {
    for (uint32_t queue = 0; queue < copy->imports.queues.count; queue++)
        backends[queue] = gpu_queue_backend(&copy->imports.queues.at[queue], queue, work);
}

/* A snapshot buffer is complete from the start, so a direct copy has no limit to wait for and needs
 * no copier. */
static int run_direct_copy(struct copy *copy, const Pb__Transfer *direct_copy,
                           struct mapping *staging, struct error *err) {
    struct regions regions = {0};
    struct copy_backend backends[MAX_GPU_QUEUES];
    size_t count = copy->imports.queues.count;
    int r = direct_copy->chunk_size && direct_copy->stream_size <= staging->size
                ? imports_find_regions(&copy->imports, direct_copy, &regions, err)
                : error_set(err, -EBADMSG, "a direct load does not fit its staging buffer");
    make_backends(copy, (struct gpu_copy){&regions, staging, false}, backends);
    for (uint64_t at = 0; r == 0 && at < direct_copy->stream_size; at += direct_copy->chunk_size) {
        uint64_t end = MIN(at + direct_copy->chunk_size, direct_copy->stream_size);
        r = check_cancelled(copy, err);
        for (size_t i = 0; r == 0 && i < count; i++)
            r = backends[i].copy(backends[i].context, at, end, staging->data + at, err);
    }
    for (size_t i = 0; r == 0 && i < count; i++)
        r = backends[i].drain(backends[i].context, err);
    regions_free(&regions);
    return r;
}

static int start_stream(struct copy *copy, struct error *err) {
    static const struct copier_callbacks callbacks = {progress, finish_copy};
    struct worker *worker = copy->worker;
    const Pb__Transfer *transfer = copy->message->transfer;
    const struct gpu_queue *first = copy->imports.queues.at;
    struct copy_backend backends[MAX_GPU_QUEUES];
    pin_in_background(copy->staging, transfer->ring_size, first->context, first->device,
                      worker->pool);
    make_backends(copy, (struct gpu_copy){&copy->regions, copy->staging, transfer->to_staging},
                  backends);
    pthread_mutex_lock(&worker->mutex);
    int r = copy->cancelled
                ? cancelled(copy, err)
                : copier_new(&copy->copier, transfer, copy->staging->data, worker->pool, backends,
                             copy->imports.queues.count, &callbacks, copy, err);
    if (r == 0)
        copier_set_limit(copy->copier, copy->limit);
    pthread_mutex_unlock(&worker->mutex);
    return r;
}

/* Runs on a thread of its own, so that all of a node's GPUs get their contexts and imports at the
 * same time. */
static void open_and_start(struct task *task) {
    struct copy *copy = CONTAINER_OF(task, struct copy, opening);
    const Pb__Transfer *transfer = copy->message->transfer;
    struct error err;
    int r = open_shards(copy, &err);
    if (r == 0) {
        copy->imports.keeps_contexts = true;
        send_report(copy, 0, NULL);
    }
    for (size_t i = 0; r == 0 && i < transfer->n_direct_copies; i++)
        r = run_direct_copy(copy, transfer->direct_copies[i], copy->direct_copies.at[i], &err);
    if (r < 0 || !copy->staging || (r = start_stream(copy, &err)) < 0)
        finish_copy(copy, r < 0 ? &err : NULL);
}

static int map_staging_buffers(struct worker *worker, struct copy *copy, struct error *err) {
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

/* Failures are ignored here. The transfer that needs the buffer tries again, and reports them. */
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

/* Takes ownership of the message. */
static void start(struct worker *worker, Pb__FromDaemon *message) {
    struct copy *copy = malloc(sizeof *copy);
    if (!copy)
        _exit(1);
    *copy = (struct copy){.worker = worker,
                          .opening.run = open_and_start,
                          .message = message,
                          .socket = worker->next_socket,
                          .limit = message->transfer->limit};
    worker->next_socket = -1;
    TAILQ_INSERT_TAIL(&worker->copies, copy, link);

    struct error err;
    int r = map_staging_buffers(worker, copy, &err);
    if ((copy->revoked = is_revoked(copy)))
        r = cancelled(copy, &err);
    if (r == 0)
        pool_submit(worker->pool, &copy->opening);
    else
        finish_copy(copy, &err);
}

/* Applies the message if it is for this copy, and frees the copy if it is over. `message` may be
 * NULL. */
static void update_copy(struct worker *worker, struct copy *copy, const Pb__FromDaemon *message) {
    bool own = message && copy->message->request == message->request;
    pthread_mutex_lock(&worker->mutex);
    copy->revoked |= !message && !copy->cancelled && is_revoked(copy);
    if (own && message->body_case == PB__FROM_DAEMON__BODY_WINDOW) {
        copy->limit = message->window->limit;
        if (copy->copier)
            copier_set_limit(copy->copier, copy->limit);
    }
    copy->cancelled |= copy->revoked || (own && message->body_case == PB__FROM_DAEMON__BODY_CANCEL);
    /* Wake the copy's thread, which may be waiting for a descriptor from a trainer that has
     * stopped. */
    if (copy->cancelled && copy->socket >= 0)
        shutdown(copy->socket, SHUT_RD);
    bool ending = copy->finished || (copy->cancelled && copy->copier);
    pthread_mutex_unlock(&worker->mutex);
    if (!ending)
        return;

    copier_free(copy->copier);
    struct error err;
    if (!copy->finished) {
        (void)cancelled(copy, &err);
        finish_copy(copy, &err);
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

/* Takes ownership of the message. */
static void handle(struct worker *worker, Pb__FromDaemon *message) {
    struct copy *copy, *next;
    TAILQ_FOREACH_SAFE(copy, &worker->copies, link, next)
        update_copy(worker, copy, message);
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
            worker->next_socket = socket;
    }
    message_free(message);
}

/* Waits until the daemon has sent something, or a trainer has revoked its GPU fd channel. */
static void wait_for_input(struct worker *worker) {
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
        update_copy(worker, copy, NULL);
}

int gpu_worker_main(void) {
    /* The worker dies with the daemon, because it may be stuck in the driver then and must not go
     * on writing to a GPU. It ignores signals to the whole process group, which the daemon
     * handles. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_NAME, "dcpd-cuda");
    signal(SIGTERM, SIG_IGN);
    signal(SIGINT, SIG_IGN);
    /* This variable would override the setting on which every deadline for NCCL depends. */
    unsetenv("NCCL_COMM_BLOCKING");
    static struct worker worker = {.next_socket = -1,
                                   .mutex = PTHREAD_MUTEX_INITIALIZER,
                                   .send_mutex = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&worker.copies);
    worker.pool = pool_new(MAX_THREADS);
    for (int r = worker.pool ? 0 : -ENOMEM; r >= 0 || r == -EAGAIN;) {
        wait_for_input(&worker);
        r = frame_receive(&worker.reader, WORKER_SOCKET);
        void *message;
        while (r >= 0 &&
               (r = frame_next(&worker.reader, &pb__from_daemon__descriptor, &message)) > 0)
            handle(&worker, message);
    }
    _exit(0);
}
