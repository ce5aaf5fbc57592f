/* The daemon's side of a process that copies between shards and staging buffers: a trainer's
 * libdcp, or the CUDA worker. Each copy in progress is a port. */
#pragma once

#include "daemon/io/channel.h"
#include "daemon/io/images.h"

enum port_state {
    PORT_UNUSED,
    PORT_OPEN,
    PORT_DONE,
    PORT_FAILED,
};

struct port {
    enum port_state state;
    bool answered; /* with progress, if only with a 0 */
    uint64_t done, limit, stream_size;
    /* After progress, and when the port stops being open; with `err` if it failed. */
    void (*changed)(struct port *port, const struct error *err);
    void *context;
    /* May be NULL. Sees each progress before `done` moves, and may refuse it. */
    int (*inspect)(struct port *port, const Pb__Progress *progress, struct error *err);

    struct copier *copier;
    uint64_t request;
    uint64_t cancelled_ms; /* when the CUDA worker was told to stop it, or 0 */
    TAILQ_ENTRY(port) link;
};

struct copier {
    struct channel *channel;
    vec_u64 mapped; /* the staging buffers that it has been sent */
    TAILQ_HEAD(, port) ports;
};

void copier_init(struct copier *copier, struct channel *channel);

/* Fills in what the lease says. */
void transfer_set_staging(Pb__Transfer *transfer, const struct lease *lease);

/* Has the process map a staging buffer ahead of its use. `message` says what else to do. */
void copier_send_staging(struct copier *copier, const struct staging_buffer *staging,
                         Pb__StagingBuffer message);

/* Sends the transfer. `lease` is NULL for one without a staging buffer. */
void copier_open(struct copier *copier, struct port *port, uint64_t request,
                 const struct lease *lease, Pb__Transfer *transfer);

/* Handles a Progress or Failure. False if no open port has that request. */
bool copier_receive(struct copier *copier, const Pb__ToDaemon *message);

bool copier_has_mapped(const struct copier *copier, uint64_t staging);
void copier_forget(struct copier *copier, uint64_t staging);

/* Fails the open ports and frees the copier's memory, but not its channel. */
void copier_lose(struct copier *copier, const struct error *cause);

void port_allow(struct port *port, uint64_t limit);

/* Stops listening to an open port, without a call. Its process may go on copying for a while. */
void port_abandon(struct port *port);
