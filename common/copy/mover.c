#include "common/copy/mover.h"

/* Each report wakes the daemon, on cores that the copy needs. */
#define REPORT_BYTES (32 * MIB)

struct track {
    struct mover_track given;
    uint64_t next;
    unsigned busy;
};

struct runner {
    struct task task;
    struct mover *mover;
    struct track *track;
    bool busy;
    uint64_t at; /* its first chunk that is under way, or UINT64_MAX */
};

struct mover {
    struct pool *pool;
    const struct mover_calls *calls;
    void *context;
    uint8_t *staging;
    uint64_t stream_size, ring_size, chunk_size;

    pthread_mutex_t mutex;
    pthread_cond_t idle;
    uint64_t limit, reported;
    bool stopping;
    struct error error;
    struct track *tracks;
    unsigned threads, busy;
    struct runner runners[];
};

static uint64_t copied_up_to(const struct mover *mover) {
    uint64_t done = mover->stream_size;
    for (unsigned i = 0; i < mover->threads; i++)
        done = MIN(done, MIN(mover->runners[i].at, mover->runners[i].track->next));
    return done;
}

static bool should_report(const struct mover *mover, uint64_t done) {
    if (done <= mover->reported || done == mover->stream_size)
        return false;
    return mover->reported == 0 || done == mover->limit ||
           done - mover->reported >= MIN(REPORT_BYTES, mover->ring_size / 4);
}

static bool has_work(const struct mover *mover, const struct track *track) {
    return !mover->stopping && !mover->error.code && track->next < mover->limit;
}

/* This and the next two are entered and left with the mutex held. */
static void note_result(struct mover *mover, int result, const struct error *err) {
    if (result < 0 && !mover->error.code)
        mover->error = *err;
    uint64_t done = copied_up_to(mover);
    if (!mover->error.code && should_report(mover, done)) {
        mover->reported = done;
        pthread_mutex_unlock(&mover->mutex);
        mover->calls->progress(mover->context, done);
        pthread_mutex_lock(&mover->mutex);
    }
}

static void copy_next(struct mover *mover, struct runner *runner) {
    const struct mover_track *track = &runner->track->given;
    uint64_t begin = runner->track->next, chunk = mover->chunk_size;
    uint64_t end = runner->track->next = MIN(begin + chunk, mover->stream_size);
    runner->at = MIN(runner->at, begin);
    struct error err;
    pthread_mutex_unlock(&mover->mutex);
    int r =
        track->copy(track->context, begin, end, mover->staging + begin % mover->ring_size, &err);
    pthread_mutex_lock(&mover->mutex);
    if (!track->lag)
        runner->at = UINT64_MAX;
    else if (begin - runner->at >= track->lag * chunk)
        runner->at += chunk;
    note_result(mover, r, &err);
}

static void drain(struct mover *mover, struct runner *runner) {
    const struct mover_track *track = &runner->track->given;
    struct error err;
    pthread_mutex_unlock(&mover->mutex);
    int r = track->drain(track->context, &err);
    pthread_mutex_lock(&mover->mutex);
    runner->at = UINT64_MAX;
    note_result(mover, r, &err);
}

static void run(struct task *task) {
    struct runner *runner = CONTAINER_OF(task, struct runner, task);
    struct mover *mover = runner->mover;
    pthread_mutex_lock(&mover->mutex);
    while (has_work(mover, runner->track) || runner->at != UINT64_MAX)
        (has_work(mover, runner->track) ? copy_next : drain)(mover, runner);
    if (mover->busy == 1 && !mover->stopping &&
        (mover->error.code || copied_up_to(mover) == mover->stream_size)) {
        pthread_mutex_unlock(&mover->mutex);
        mover->calls->finished(mover->context, mover->error.code ? &mover->error : NULL);
        pthread_mutex_lock(&mover->mutex);
    }
    runner->busy = false;
    runner->track->busy--;
    mover->busy--;
    pthread_cond_signal(&mover->idle);
    pthread_mutex_unlock(&mover->mutex);
}

static unsigned threads_of(const struct mover_track *track) {
    return MAX(1, MIN(track->threads, MOVER_MAX_THREADS));
}

int mover_new(struct mover **out, const Pb__Transfer *transfer, uint8_t *staging, struct pool *pool,
              const struct mover_track *tracks, size_t track_count, const struct mover_calls *calls,
              void *context, struct error *err) {
    uint64_t ring = transfer->ring_size, chunk = transfer->chunk_size;
    if (!chunk || !ring || !transfer->stream_size || ring > transfer->staging_size ||
        (ring < transfer->stream_size && ring % chunk))
        return error_set(err, -EBADMSG, "dcpd asked for a copy that does not fit its image");
    unsigned threads = 0;
    for (size_t i = 0; i < track_count; i++)
        threads += threads_of(&tracks[i]);
    struct mover *mover = calloc(1, sizeof *mover + threads * sizeof *mover->runners);
    if (!mover || !(mover->tracks = new_array(track_count, sizeof *mover->tracks))) {
        free(mover);
        return error_memory(err);
    }
    mover->pool = pool;
    mover->calls = calls;
    mover->context = context;
    mover->staging = staging;
    mover->stream_size = transfer->stream_size;
    mover->ring_size = ring;
    mover->chunk_size = chunk;
    pthread_mutex_init(&mover->mutex, NULL);
    pthread_cond_init(&mover->idle, NULL);
    for (size_t i = 0; i < track_count; i++) {
        mover->tracks[i].given = tracks[i];
        for (unsigned thread = 0; thread < threads_of(&tracks[i]); thread++)
            mover->runners[mover->threads++] = (struct runner){
                .task.run = run, .mover = mover, .track = &mover->tracks[i], .at = UINT64_MAX};
    }
    *out = mover;
    return 0;
}

void mover_allow(struct mover *mover, uint64_t limit) {
    pthread_mutex_lock(&mover->mutex);
    limit = limit >= mover->stream_size ? mover->stream_size : round_down(limit, mover->chunk_size);
    mover->limit = MAX(mover->limit, limit);
    for (unsigned i = 0; i < mover->threads; i++) {
        struct runner *runner = &mover->runners[i];
        struct track *track = runner->track;
        if (!runner->busy && has_work(mover, track) &&
            track->busy < divide_up(mover->limit - track->next, mover->chunk_size)) {
            runner->busy = true;
            track->busy++;
            mover->busy++;
            pool_submit(mover->pool, &runner->task);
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
    free(mover->tracks);
    free(mover);
}
