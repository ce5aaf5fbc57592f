/* Requests to one member's snapshot server, which may be this node's own. The calls block, and are
 * for worker threads. */
#pragma once

#include "common/net/connection.h"
#include "daemon/snapshot/cache.h"

/* Borrows what it is given. It connects at its first request, and again after a failure. */
struct snapshot_client {
    struct snapshot_cache *cache;
    const Pb__ServerList *servers;
    uint32_t to; /* the server's position in the list */
    struct connection connection;
};

/* A request of one kind, without its key and step: SNAPSHOT_REQUEST(READ, read, &read). */
#define SNAPSHOT_REQUEST(KIND, field, pointer)                                         \
    ((Pb__SnapshotRequest){PROTOBUF_C_MESSAGE_INIT(&pb__snapshot_request__descriptor), \
                           .kind_case = PB__SNAPSHOT_REQUEST__KIND_##KIND, .field = (pointer)})

struct snapshot_client snapshot_client_make(struct snapshot_cache *cache,
                                            const Pb__ServerList *servers, uint32_t to,
                                            uint64_t silence_ms, const atomic_bool *cancelled);

/* On success *out has the result that fits the request, and the caller frees it. `out` may be NULL.
 */
int snapshot_client_request(struct snapshot_client *client, Pb__SnapshotRequest request,
                            struct step_id step, Pb__SnapshotReply **out, struct error *err);

/* Gives the record of a rank's buffer, which lives as long as the reply. */
int snapshot_client_describe(struct snapshot_client *client, struct step_id step, uint32_t rank,
                             Pb__SnapshotReply **reply, const Pb__SnapshotBuffer **record,
                             struct error *err);

int snapshot_client_read(struct snapshot_client *client, struct step_id step, uint32_t rank,
                         uint64_t offset, uint8_t *data, size_t size, struct error *err);

/* For another node only: requests a range, which one or more calls of snapshot_client_receive()
 * then take. */
int snapshot_client_begin_read(struct snapshot_client *client, struct step_id step, uint32_t rank,
                               uint64_t offset, size_t size, struct error *err);
int snapshot_client_receive(struct snapshot_client *client, uint8_t *data, size_t size,
                            struct error *err);

void snapshot_client_close(struct snapshot_client *client);
