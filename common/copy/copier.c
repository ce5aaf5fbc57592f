#include "common/copy/copier.h"

#include "common/base/vec.h"

/* Progress is reported seldom, because each report wakes the daemon on cores that the copy
 * needs. */
#define REPORT_BYTES (32 * MIB)
/* With positions, the sooner a chunk is written, the less memory is touched. */
#define REPORT_BYTES_WITH_POSITIONS (8 * MIB)

struct backend_state {
    struct copy_backend backend;
    uint64_t next;
    unsigned busy;
};

struct copy_thread {
    struct task task;
    struct copier *copier;
    struct backend_state *state;
    bool busy;
    uint64_t at; /* the offset of its first chunk in flight, or UINT64_MAX */
};

struct copier {
    struct pool *pool;
    const struct copier_callbacks *callbacks;
    void *context;
    uint8_t *staging;
    uint64_t staging_size, stream_size, ring_size, chunk_size, report_bytes;

    pthread_mutex_t mutex;
    pthread_cond_t idle;
    uint64_t limit, reported;
    vec_u32 positions; /* for each chunk up to the limit; empty for a ring */
    bool stopping;
    struct error error;
    struct backend_state *backend_states;
    unsigned threads, busy;
    struct copy_thread copy_threads[];
};

static uint64_t copied_up_to(const struct copier *copier) {
    uint64_t done = copier->stream_size;
    for (unsigned i = 0; i < copier->threads; i++)
        done = MIN(done, MIN(copier->copy_threads[i].at, copier->copy_threads[i].state->next));
    return done;
}

static bool should_report(const struct copier *copier, uint64_t done) {
    if (done <= copier->reported || done == copier->stream_size)
        return false;
    return copier->reported == 0 || done == copier->limit ||
           done - copier->reported >= copier->report_bytes;
}

static bool has_work(const struct copier *copier, const struct backend_state *state) {
    return !copier->stopping && !copier->error.code && state->next < copier->limit;
}

/* note_result(), copy_next() and drain() are entered and left with the mutex held. */
static void note_result(struct copier *copier, int result, const struct error *err) {
    if (result < 0 && !copier->error.code)
        copier->error = *err;
    uint64_t done = copied_up_to(copier);
    if (!copier->error.code && should_report(copier, done)) {
        copier->reported = done;
        pthread_mutex_unlock(&copier->mutex);
        copier->callbacks->progress(copier->context, done);
        pthread_mutex_lock(&copier->mutex);
    }
}

static void copy_next(struct copier *copier, struct copy_thread *thread) {
    const struct copy_backend *backend = &thread->state->backend;
    uint64_t begin = thread->state->next, chunk = copier->chunk_size;
    uint64_t end = thread->state->next = MIN(begin + chunk, copier->stream_size);
    thread->at = MIN(thread->at, begin);
    uint64_t offset = copier->positions.count ? copier->positions.at[begin / chunk] * chunk
                                              : begin % copier->ring_size;
    struct error err;
    pthread_mutex_unlock(&copier->mutex);
    int r = backend->copy(backend->context, begin, end, copier->staging + offset, &err);
    pthread_mutex_lock(&copier->mutex);
    if (!backend->lag)
        thread->at = UINT64_MAX;
    else if (begin - thread->at >= backend->lag * chunk)
        thread->at += chunk;
    note_result(copier, r, &err);
}

static void drain(struct copier *copier, struct copy_thread *thread) {
    const struct copy_backend *backend = &thread->state->backend;
    struct error err;
    pthread_mutex_unlock(&copier->mutex);
    int r = backend->drain(backend->context, &err);
    pthread_mutex_lock(&copier->mutex);
    thread->at = UINT64_MAX;
    note_result(copier, r, &err);
}

static void run(struct task *task) {
    struct copy_thread *thread = CONTAINER_OF(task, struct copy_thread, task);
    struct copier *copier = thread->copier;
    pthread_mutex_lock(&copier->mutex);
    while (has_work(copier, thread->state) || thread->at != UINT64_MAX)
        (has_work(copier, thread->state) ? copy_next : drain)(copier, thread);
    if (copier->busy == 1 && !copier->stopping &&
        (copier->error.code || copied_up_to(copier) == copier->stream_size)) {
        pthread_mutex_unlock(&copier->mutex);
        copier->callbacks->finished(copier->context, copier->error.code ? &copier->error : NULL);
        pthread_mutex_lock(&copier->mutex);
    }
    thread->busy = false;
    thread->state->busy--;
    copier->busy--;
    pthread_cond_signal(&copier->idle);
    pthread_mutex_unlock(&copier->mutex);
}

static unsigned threads_of(const struct copy_backend *backend) {
    return MAX(1, MIN(backend->threads, COPIER_MAX_THREADS));
}

int copier_new(struct copier **out, const Pb__Transfer *transfer, uint8_t *staging,
               struct pool *pool, const struct copy_backend *backends, size_t backend_count,
               const struct copier_callbacks *callbacks, void *context, struct error *err) {
    uint64_t ring = transfer->ring_size, chunk = transfer->chunk_size;
    if (!chunk || !ring || !transfer->stream_size || ring > transfer->staging_size ||
        (ring < transfer->stream_size && ring % chunk))
        return error_set(err, -EBADMSG,
                         "dcpd asked for a copy that does not fit its staging buffer");
    unsigned threads = 0;
    for (size_t i = 0; i < backend_count; i++)
        threads += threads_of(&backends[i]);
    struct copier *copier = calloc(1, sizeof *copier + threads * sizeof *copier->copy_threads);
    if (!copier ||
        !(copier->backend_states = new_array(backend_count, sizeof *copier->backend_states))) {
        free(copier);
        return error_memory(err);
    }
    copier->pool = pool;
    copier->callbacks = callbacks;
    copier->context = context;
    copier->staging = staging;
    copier->stream_size = transfer->stream_size;
    copier->ring_size = ring;
    copier->chunk_size = chunk;
    copier->staging_size = transfer->staging_size;
    copier->report_bytes =
        transfer->n_positions ? REPORT_BYTES_WITH_POSITIONS : MIN(REPORT_BYTES, ring / 4);
    pthread_mutex_init(&copier->mutex, NULL);
    pthread_cond_init(&copier->idle, NULL);
    for (size_t i = 0; i < backend_count; i++) {
        copier->backend_states[i].backend = backends[i];
        for (unsigned n = 0; n < threads_of(&backends[i]); n++)
            copier->copy_threads[copier->threads++] =
                (struct copy_thread){.task.run = run,
                                     .copier = copier,
                                     .state = &copier->backend_states[i],
                                     .at = UINT64_MAX};
    }
    *out = copier;
    return 0;
}

int copier_add_positions(struct copier *copier, const uint32_t *positions, size_t count,
                         struct error *err) {
    uint64_t chunk = copier->chunk_size;
    int r = 0;
    pthread_mutex_lock(&copier->mutex);
    for (size_t i = 0; r == 0 && i < count; i++) {
        uint64_t begin = copier->positions.count * chunk;
        if (begin >= copier->stream_size || positions[i] > copier->staging_size / chunk ||
            positions[i] * chunk + MIN(chunk, copier->stream_size - begin) > copier->staging_size)
            r = error_set(err, -EBADMSG, "dcpd put a chunk outside its staging buffer");
        else if (!vec_push(&copier->positions, positions[i]))
            r = error_memory(err);
    }
    pthread_mutex_unlock(&copier->mutex);
    return r;
}

void copier_set_limit(struct copier *copier, uint64_t limit) {
    pthread_mutex_lock(&copier->mutex);
    if (copier->positions.count)
        limit = MIN(limit, copier->positions.count * copier->chunk_size);
    limit =
        limit >= copier->stream_size ? copier->stream_size : round_down(limit, copier->chunk_size);
    copier->limit = MAX(copier->limit, limit);
    for (unsigned i = 0; i < copier->threads; i++) {
        struct copy_thread *thread = &copier->copy_threads[i];
        struct backend_state *state = thread->state;
        if (!thread->busy && has_work(copier, state) &&
            state->busy < divide_up(copier->limit - state->next, copier->chunk_size)) {
            thread->busy = true;
            state->busy++;
            copier->busy++;
            pool_submit(copier->pool, &thread->task);
        }
    }
    pthread_mutex_unlock(&copier->mutex);
}

void copier_free(struct copier *copier) {
    if (!copier)
        return;
    pthread_mutex_lock(&copier->mutex);
    copier->stopping = true;
    while (copier->busy)
        pthread_cond_wait(&copier->idle, &copier->mutex);
    pthread_mutex_unlock(&copier->mutex);
    pthread_cond_destroy(&copier->idle);
    pthread_mutex_destroy(&copier->mutex);
    vec_free(&copier->positions);
    free(copier->backend_states);
    free(copier);
}
