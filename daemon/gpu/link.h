/* The daemon's hold on its CUDA worker: a process of its own, since one CUDA error can poison a
 * whole process. It is started at the first GPU copy, and again after it has died. */
#pragma once

#include "daemon/daemon.h"
#include "daemon/io/copier.h"

/* Starts the worker if there is none. */
int gpu_link_start(struct daemon *daemon, struct error *err);

/* As copier_send_staging(), if there is a worker. */
void gpu_link_send_staging(struct daemon *daemon, const struct staging_buffer *staging,
                           Pb__StagingBuffer message);

/* Borrows the socket of the shards' chunks, which may be -1. */
int gpu_link_open(struct daemon *daemon, struct port *port, const struct lease *lease,
                  Pb__Transfer *transfer, int socket, struct error *err);

/* Has the worker serve a relay on the borrowed socket. */
int gpu_link_relay(struct daemon *daemon, int socket, struct error *err);

/* The port closes once the worker has let go of the trainer's memory, or has been killed for not
 * doing so. Repeating the call does no harm. */
void gpu_link_cancel(struct daemon *daemon, struct port *port);

void gpu_link_forget(struct daemon *daemon, uint64_t staging);

/* Also ends a worker that no trainer needs, since its contexts take GPU memory. */
void gpu_link_tick(struct daemon *daemon, bool needed);

/* daemon->gpu is NULL once the worker has gone. */
void gpu_link_stop(struct daemon *daemon);

/* 0 if there is no worker. */
int gpu_link_pid(const struct daemon *daemon);
