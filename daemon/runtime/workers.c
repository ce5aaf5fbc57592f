#include "daemon/runtime/workers.h"

#include <pthread.h>
#include <semaphore.h>
#include <uv.h>

/* Each stream limits its own number of threads. The pool is large so that a job whose storage
 * hangs, under all of its requests, still leaves threads for other jobs. */
enum {
    MAX_THREADS = 4096
};

struct workers {
    struct pool *pool;
    uv_async_t wake;
    pthread_mutex_t mutex;
    TAILQ_HEAD(, task) finished;
    size_t outstanding;
};

static void drain(uv_async_t *wake) {
    struct workers *workers = wake->data;
    pthread_mutex_lock(&workers->mutex);
    for (struct task *task; (task = TAILQ_FIRST(&workers->finished));) {
        TAILQ_REMOVE(&workers->finished, task, link);
        workers->outstanding--;
        pthread_mutex_unlock(&workers->mutex);
        struct work *work = CONTAINER_OF(task, struct work, task);
        work->done(work);
        pthread_mutex_lock(&workers->mutex);
    }
    pthread_mutex_unlock(&workers->mutex);
}

static void run(struct task *task) {
    struct work *work = CONTAINER_OF(task, struct work, task);
    struct workers *workers = work->workers;
    if (work->run)
        work->run(work);
    pthread_mutex_lock(&workers->mutex);
    TAILQ_INSERT_TAIL(&workers->finished, task, link);
    pthread_mutex_unlock(&workers->mutex);
    uv_async_send(&workers->wake);
}

struct workers *workers_new(uv_loop_t *loop) {
    struct workers *workers = calloc(1, sizeof *workers);
    if (!workers)
        return NULL;
    workers->pool = pool_new(MAX_THREADS);
    if (!workers->pool || uv_async_init(loop, &workers->wake, drain) < 0) {
        pool_free(workers->pool);
        free(workers);
        return NULL;
    }
    workers->wake.data = workers;
    pthread_mutex_init(&workers->mutex, NULL);
    TAILQ_INIT(&workers->finished);
    return workers;
}

void work_submit(struct workers *workers, struct work *work) {
    work->workers = workers;
    work->task.run = run;
    pthread_mutex_lock(&workers->mutex);
    workers->outstanding++;
    pthread_mutex_unlock(&workers->mutex);
    if (work->run)
        pool_submit(workers->pool, &work->task);
    else
        run(&work->task);
}

struct loop_call {
    struct work work;
    void (*call)(void *context);
    void *context;
    sem_t done;
};

static void make_loop_call(struct work *work) {
    struct loop_call *loop_call = CONTAINER_OF(work, struct loop_call, work);
    loop_call->call(loop_call->context);
    sem_post(&loop_call->done);
}

void work_on_loop(struct workers *workers, void (*call)(void *context), void *context) {
    struct loop_call loop_call = {.work.done = make_loop_call, .call = call, .context = context};
    sem_init(&loop_call.done, 0, 0);
    work_submit(workers, &loop_call.work);
    while (sem_wait(&loop_call.done) < 0)
        continue;
    sem_destroy(&loop_call.done);
}

bool workers_idle(struct workers *workers) {
    pthread_mutex_lock(&workers->mutex);
    bool idle = workers->outstanding == 0;
    pthread_mutex_unlock(&workers->mutex);
    return idle;
}

static void release(uv_handle_t *wake) {
    free(wake->data);
}

void workers_close(struct workers *workers) {
    pool_free(workers->pool);
    uv_close((uv_handle_t *)&workers->wake, release);
}
