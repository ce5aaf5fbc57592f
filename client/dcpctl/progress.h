/* A progress bar on standard error, if that is a terminal. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Set `doing`, `done` and `total` in a zeroed struct. The counts are bytes. */
struct progress {
    const char *doing;
    const _Atomic uint64_t *done, *total;
    pthread_t thread;
    bool drawing;
    atomic_bool ended;
};

void progress_start(struct progress *progress);

/* Erases the bar. */
void progress_end(struct progress *progress);
