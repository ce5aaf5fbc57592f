#include "common/copy/mover.h"

/* Each report wakes the daemon, on cores that the copy needs. */
#define REPORT_BYTES (32 * MIB)

struct runner {
    struct task task;
    struct mover *mover;
    bool busy;
    uint64_t at; /* the chunk that it is copying, or UINT64_MAX */
};

struct mover {
    struct pool *pool;
    const struct mover_calls *calls;
    void *context;
    uint8_t *image;
    uint64_t stream_size, ring_size, chunk_size;

    pthread_mutex_t mutex;
    pthread_cond_t idle;
    uint64_t limit, next, reported;
    bool stopping;
    struct error error;
    unsigned threads, busy;
    struct runner runners[];
};

static uint64_t copied_up_to(const struct mover *mover) {
    uint64_t done = mover->next;
    for (unsigned i = 0; i < mover->threads; i++)
        done = MIN(done, mover->runners[i].at);
    return done;
}

static bool should_report(const struct mover *mover, uint64_t done) {
    if (done <= mover->reported || done == mover->stream_size)
        return false;
    return mover->reported == 0 || done == mover->limit ||
           done - mover->reported >= MIN(REPORT_BYTES, mover->ring_size / 4);
}

static bool has_work(const struct mover *mover) {
    return !mover->stopping && !mover->error.code && mover->next < mover->limit;
}

/* Entered and left with the mutex held. */
static void copy_next(struct mover *mover, struct runner *runner) {
    uint64_t begin = runner->at = mover->next;
    uint64_t end = mover->next = MIN(begin + mover->chunk_size, mover->stream_size);
    struct error err;
    pthread_mutex_unlock(&mover->mutex);
    int r = mover->calls->copy(mover->context, begin, end, mover->image + begin % mover->ring_size,
                               &err);
    pthread_mutex_lock(&mover->mutex);
    runner->at = UINT64_MAX;
    if (r < 0 && !mover->error.code)
        mover->error = err;
    uint64_t done = copied_up_to(mover);
    if (!mover->error.code && should_report(mover, done)) {
        mover->reported = done;
        pthread_mutex_unlock(&mover->mutex);
        mover->calls->progress(mover->context, done);
        pthread_mutex_lock(&mover->mutex);
    }
}

static void run(struct task *task) {
    struct runner *runner = CONTAINER_OF(task, struct runner, task);
    struct mover *mover = runner->mover;
    pthread_mutex_lock(&mover->mutex);
    while (has_work(mover))
        copy_next(mover, runner);
    if (mover->busy == 1 && !mover->stopping &&
        (mover->error.code || mover->next == mover->stream_size)) {
        pthread_mutex_unlock(&mover->mutex);
        mover->calls->finished(mover->context, mover->error.code ? &mover->error : NULL);
        pthread_mutex_lock(&mover->mutex);
    }
    runner->busy = false;
    mover->busy--;
    pthread_cond_signal(&mover->idle);
    pthread_mutex_unlock(&mover->mutex);
}

int mover_new(struct mover **out, const Pb__Transfer *transfer, uint8_t *image, struct pool *pool,
              unsigned threads, const struct mover_calls *calls, void *context, struct error *err) {
    uint64_t ring = transfer->ring_size, chunk = transfer->chunk_size;
    if (!chunk || !ring || !transfer->stream_size || ring > transfer->image_size ||
        (ring < transfer->stream_size && ring % chunk))
        return error_set(err, -EBADMSG, "dcpd asked for a copy that does not fit its image");
    threads = MAX(1, MIN(threads, MOVER_MAX_THREADS));
    struct mover *mover = calloc(1, sizeof *mover + threads * sizeof *mover->runners);
    if (!mover)
        return error_memory(err);
    mover->pool = pool;
    mover->calls = calls;
    mover->context = context;
    mover->image = image;
    mover->stream_size = transfer->stream_size;
    mover->ring_size = ring;
    mover->chunk_size = chunk;
    mover->threads = threads;
    pthread_mutex_init(&mover->mutex, NULL);
    pthread_cond_init(&mover->idle, NULL);
    for (unsigned i = 0; i < threads; i++)
        mover->runners[i] = (struct runner){.task.run = run, .mover = mover, .at = UINT64_MAX};
    *out = mover;
    return 0;
}

void mover_allow(struct mover *mover, uint64_t limit) {
    pthread_mutex_lock(&mover->mutex);
    limit = limit >= mover->stream_size ? mover->stream_size : round_down(limit, mover->chunk_size);
    mover->limit = MAX(mover->limit, limit);
    uint64_t chunks =
        has_work(mover) ? divide_up(mover->limit - mover->next, mover->chunk_size) : 0;
    for (unsigned i = 0; i < mover->threads && mover->busy < chunks; i++) {
        if (!mover->runners[i].busy) {
            mover->runners[i].busy = true;
            mover->busy++;
            pool_submit(mover->pool, &mover->runners[i].task);
        }
    }
    pthread_mutex_unlock(&mover->mutex);
}

void mover_free(struct mover *mover) {
    if (!mover)
        return;
    pthread_mutex_lock(&mover->mutex);
    mover->stopping = true;
    while (mover->busy)
        pthread_cond_wait(&mover->idle, &mover->mutex);
    pthread_mutex_unlock(&mover->mutex);
    pthread_cond_destroy(&mover->idle);
    pthread_mutex_destroy(&mover->mutex);
    free(mover);
}
