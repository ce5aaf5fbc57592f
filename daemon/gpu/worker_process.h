/* Starts, stops and talks to the CUDA worker. The worker is a separate process, since one CUDA
 * error can poison a whole process. It is started at the first GPU copy, and again after it has
 * died. */
#pragma once

#include "daemon/runtime/node.h"
#include "daemon/transfer/copy_session.h"

struct gpu_process {
    struct node *node;
    const struct staging_pool *staging_pool;
    struct running_worker *running; /* NULL if there is no worker */
};

/* Starts the worker if there is none. */
int gpu_process_start(struct gpu_process *gpu, struct error *err);

/* As copy_process_send_staging(), if there is a worker. */
void gpu_process_send_staging(struct gpu_process *gpu, const struct staging_buffer *staging,
                              Pb__StagingBuffer message);

/* Opens a copy session with the worker. Borrows the socket over which the trainer shares its GPU
 * memory, which may be -1. */
int gpu_process_open(struct gpu_process *gpu, struct copy_session *session,
                     const struct allocation *allocation, Pb__Transfer *transfer, int socket,
                     struct error *err);

/* Has the worker serve a relay on the borrowed socket. */
int gpu_process_relay(struct gpu_process *gpu, int socket, struct error *err);

/* The copy session closes once the worker has let go of the trainer's memory, or has been killed
 * for not doing so. Repeating the call does no harm. */
void gpu_process_cancel(struct gpu_process *gpu, struct copy_session *session);

void gpu_process_forget(struct gpu_process *gpu, uint64_t staging_id);

/* Kills a worker that ignores a cancellation. It also ends a worker that no trainer needs, since
 * the worker's contexts take GPU memory. */
void gpu_process_tick(struct gpu_process *gpu, bool needed);

/* gpu_process_pid() is 0 once the worker has gone. */
void gpu_process_stop(struct gpu_process *gpu);

/* 0 if there is no worker. */
int gpu_process_pid(const struct gpu_process *gpu);
