#include "common/base/closer.h"

#include <unistd.h>

#include "common/base/pool.h"

/* Enough that a mount which hangs leaves threads for the descriptors of other mounts. */
enum {
    MAX_THREADS = 1024
};

struct closing {
    struct task task;
    int descriptor;
};

static struct pool *pool;

bool closer_start(void) {
    pool = pool_new(MAX_THREADS);
    return pool;
}

void closer_stop(void) {
    pool_free(pool);
    pool = NULL;
}

static void run(struct task *task) {
    struct closing *closing = CONTAINER_OF(task, struct closing, task);
    close(closing->descriptor);
    free(closing);
}

void close_in_background(int descriptor) {
    if (descriptor < 0)
        return;
    struct closing *closing = pool ? malloc(sizeof *closing) : NULL;
    if (!closing) {
        close(descriptor);
        return;
    }
    *closing = (struct closing){.task.run = run, .descriptor = descriptor};
    pool_submit(pool, &closing->task);
}
