/* The GPU fd channel: a socket pair between a call and the CUDA worker. It carries the descriptors
 * of VMM chunks. It also works without the daemon as a signal: the trainer shuts its end down to
 * make the worker close the GPU memory, and the worker shuts its end down once it has. */
#pragma once

#include "common/base/error.h"

struct gpu_shards;

/* Creates the socket pair, and starts the thread that serves descriptors if there are chunks. */
int fd_channel_open(struct gpu_shards *gpu, struct error *err);
void fd_channel_close(struct gpu_shards *gpu);

/* Returns the end that goes to the worker with the call, which the caller closes. Returns -1 if
 * `gpu` is NULL or has nothing for the worker. */
int fd_channel_take_worker_end(struct gpu_shards *gpu);

/* For a call that no daemon will answer: tells the worker to close the trainer's memory, waits
 * briefly until it has, and closes the channel. Accepts NULL. */
void fd_channel_revoke(struct gpu_shards *gpu);

/* Revokes the channel and opens a new one, for a call that is sent again. */
int fd_channel_reopen(struct gpu_shards *gpu, struct error *err);
