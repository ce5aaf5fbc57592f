/* Serving a SnapshotRequest, for another node or for one of this node's own threads. */
#pragma once

#include "daemon/snapshot/cache.h"

struct served_request {
    struct snapshot_cache *cache;
    const Pb__SnapshotRequest *request;

    Pb__SnapshotReply *reply;       /* NULL if memory runs out */
    struct snapshot_buffer *buffer; /* to read from, for a `read` that has not failed */
};

/* The kind of result that a request has unless it fails. */
Pb__SnapshotReply__ResultCase snapshot_request_result(const Pb__SnapshotRequest *request);

/* Both functions are for worker threads, which wait while the loop does the work.
 * served_request_free() frees the reply and releases the buffer. */
void snapshot_request_serve(struct served_request *served);
void served_request_free(struct served_request *served);
