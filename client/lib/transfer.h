/* The copy that this process makes between a request's shards and a staging buffer. It runs on the
 * pool's threads, which report its progress and its failure straight to the daemon. One thread at a
 * time calls these functions. */
#pragma once

#include "client/lib/gpu/shards.h"
#include "client/lib/sender.h"
#include "common/base/pool.h"

/* A transfer borrows all of this until transfer_stop(). */
struct transfer_context {
    struct sender *sender;
    struct pool *pool;
    unsigned copy_threads; /* 0 for this rank's share of the node's cores */
    uint64_t request_id;
    bool is_save;
    const dcp_state *state;
    const struct gpu_shards *gpu;      /* NULL without GPU shards */
    struct change_check *change_check; /* NULL unless the request is a lazy save */
};

struct transfer;

/* Starts the copy that the daemon's message describes. *out needs transfer_stop() even on
 * failure. */
int transfer_start(const struct transfer_context *context, const Pb__Transfer *message,
                   struct mapping *mapping, struct transfer **out, struct error *err);

/* Lets the copy go on up to the window's limit. Accepts NULL. */
void transfer_take_window(struct transfer *transfer, const Pb__Window *window);

/* Whether the transfer, which may be NULL, copies to or from this staging buffer. */
bool transfer_uses(const struct transfer *transfer, uint64_t staging_id);

/* Stops the copy, frees the transfer if there is one, and sets the pointer to NULL. Afterwards
 * neither the shards nor the staging buffer are touched. */
void transfer_stop(struct transfer **transfer);
