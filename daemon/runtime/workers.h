/* Work that would block the loop runs on a worker thread and reports back on the loop. */
#pragma once

#include "daemon/core/work.h"

struct workers;
struct uv_loop_s;

struct workers *workers_new(struct uv_loop_s *loop);

/* Borrows the work until `done`. Works without `run` are done in the order of submission.
 * Callable from any thread. */
void work_submit(struct workers *workers, struct work *work);

/* For other threads: has the loop make the call, and waits for that. */
void work_on_loop(struct workers *workers, void (*call)(void *context), void *context);

bool workers_idle(struct workers *workers);

/* The workers are idle. They are gone once the loop has run again. */
void workers_close(struct workers *workers);
