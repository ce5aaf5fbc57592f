#include "common/base/pool.h"

#include <errno.h>

#include "common/base/machine.h"

enum {
    IDLE_MS = 10000
};

struct pool {
    pthread_mutex_t mutex;
    pthread_cond_t work, emptied;
    TAILQ_HEAD(, task) queue;
    unsigned queued, threads, idle, max_threads;
    bool closing;
    /* Each thread that ends joins the one that ended before it. */
    pthread_t ended;
    bool has_ended;
};

/* Returns the next task, or NULL when this thread should end. One thread always stays, so that a
 * submitted task runs even if no further thread can be started. */
static struct task *next_task(struct pool *pool) {
    while (TAILQ_EMPTY(&pool->queue)) {
        if (pool->closing)
            return NULL;
        pool->idle++;
        int r = pool->threads == 1
                    ? pthread_cond_wait(&pool->work, &pool->mutex)
                    : condition_wait_until(&pool->work, &pool->mutex, now_ms() + IDLE_MS);
        pool->idle--;
        if (r == ETIMEDOUT && TAILQ_EMPTY(&pool->queue) && pool->threads > 1)
            return NULL;
    }
    struct task *task = TAILQ_FIRST(&pool->queue);
    TAILQ_REMOVE(&pool->queue, task, link);
    pool->queued--;
    return task;
}

static void *serve(void *argument) {
    struct pool *pool = argument;
    pthread_mutex_lock(&pool->mutex);
    for (struct task *task; (task = next_task(pool));) {
        pthread_mutex_unlock(&pool->mutex);
        task->run(task);
        pthread_mutex_lock(&pool->mutex);
    }
    pthread_t previous = pool->ended;
    bool has_previous = pool->has_ended;
    pool->ended = pthread_self();
    pool->has_ended = true;
    pool->threads--;
    pthread_cond_signal(&pool->emptied);
    pthread_mutex_unlock(&pool->mutex);
    if (has_previous)
        pthread_join(previous, NULL);
    return NULL;
}

struct pool *pool_new(unsigned max_threads) {
    struct pool *pool = calloc(1, sizeof *pool);
    if (!pool)
        return NULL;
    pthread_mutex_init(&pool->mutex, NULL);
    condition_init(&pool->work);
    condition_init(&pool->emptied);
    TAILQ_INIT(&pool->queue);
    pool->max_threads = max_threads;
    pool->threads = 1;
    pthread_t thread;
    if (thread_start(&thread, serve, pool) < 0) {
        free(pool);
        return NULL;
    }
    return pool;
}

void pool_submit(struct pool *pool, struct task *task) {
    pthread_t thread;
    pthread_mutex_lock(&pool->mutex);
    TAILQ_INSERT_TAIL(&pool->queue, task, link);
    pool->queued++;
    if (pool->queued > pool->idle && pool->threads < pool->max_threads &&
        thread_start(&thread, serve, pool) == 0)
        pool->threads++;
    pthread_cond_signal(&pool->work);
    pthread_mutex_unlock(&pool->mutex);
}

void pool_free(struct pool *pool) {
    if (!pool)
        return;
    pthread_mutex_lock(&pool->mutex);
    pool->closing = true;
    pthread_cond_broadcast(&pool->work);
    while (pool->threads)
        pthread_cond_wait(&pool->emptied, &pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
    pthread_join(pool->ended, NULL);
    pthread_cond_destroy(&pool->work);
    pthread_cond_destroy(&pool->emptied);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}
