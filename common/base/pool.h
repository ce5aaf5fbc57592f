/* Worker threads that come and go with the work. A task gets a thread of its own up to the pool's
 * limit, so that one which hangs on storage does not hold up the others. */
#pragma once

#include "common/base/util.h"

struct task {
    void (*run)(struct task *task); /* may free the task */
    TAILQ_ENTRY(task) link;
};

struct pool;

/* Returns NULL if memory or the first thread cannot be had. */
struct pool *pool_new(unsigned max_threads);

/* Borrows the task until it runs. Callable from any thread. */
void pool_submit(struct pool *pool, struct task *task);

/* Waits for every submitted task. */
void pool_free(struct pool *pool);
