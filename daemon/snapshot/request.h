/* Serving a SnapshotRequest, for another node or for one of this node's own threads. */
#pragma once

#include "daemon/snapshot/cache.h"

struct served_request {
    struct snapshot_cache *cache;
    const Pb__SnapshotRequest *request;

    Pb__SnapshotReply *reply;       /* NULL if memory runs out */
    struct snapshot_buffer *buffer; /* to read from, for a `read` that has not failed */
};

/* The result that the request has unless it fails. */
Pb__SnapshotReply__ResultCase snapshot_request_result(const Pb__SnapshotRequest *request);

/* These two are for worker threads, which wait while the loop does the work. The second frees what
 * the first has given. */
void snapshot_request_serve(struct served_request *served);
void served_request_free(struct served_request *served);
