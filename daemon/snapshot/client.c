#include "daemon/snapshot/client.h"

#include "common/net/frame.h"
#include "daemon/snapshot/request.h"
#include "daemon/snapshot/server.h"

struct snapshot_client snapshot_client_make(struct snapshot_cache *cache,
                                            const Pb__ServerList *servers, uint32_t to,
                                            uint64_t silence_ms, const atomic_bool *cancelled) {
    return (struct snapshot_client){cache, servers, to, {-1, NULL, silence_ms, cancelled}};
}

void snapshot_client_close(struct snapshot_client *client) {
    connection_close(&client->connection);
}

static bool is_own(const struct snapshot_client *client) {
    return client->to == client->servers->own;
}

/* Closes the connection, and names the server in the error. */
static int fail(struct snapshot_client *client, struct error *err) {
    const Pb__ServerList *servers = client->servers;
    snapshot_client_close(client);
    if (!is_own(client) && client->to < servers->n_ports)
        error_prefix(err, "the dcpd at %s, port %u", servers->hosts[client->to],
                     servers->ports[client->to]);
    return error_code(err);
}

static int dial(struct snapshot_client *client, struct error *err) {
    const Pb__ServerList *servers = client->servers;
    if (client->to >= servers->n_ports || !servers->ports[client->to])
        return error_set(err, -ENXIO, "it serves no snapshots");
    struct tls_handshake handshake = {.timeout_ms =
                                          MIN(client->connection.silence_ms, SNAPSHOT_CONNECT_MS),
                                      .key = from_binary(servers->key)};
    int r = connection_dial(&client->connection, servers->hosts[client->to],
                            (uint16_t)servers->ports[client->to], handshake.timeout_ms, err);
    return r < 0 || servers->plain ? r : connection_secure(&client->connection, &handshake, err);
}

static int request_other_node(struct snapshot_client *client, const Pb__SnapshotRequest *request,
                              Pb__SnapshotReply **reply, struct error *err) {
    struct connection *connection = &client->connection;
    int r = connection->socket < 0 ? dial(client, err) : 0;
    if (r == 0)
        r = connection_send_message(connection, request, err);
    return r < 0 ? r
                 : connection_receive_message(connection, &pb__snapshot_reply__descriptor,
                                              FRAME_MAX, reply, err);
}

static Pb__SnapshotReply *request_own_node(const struct snapshot_client *client,
                                           const Pb__SnapshotRequest *request, uint8_t *data) {
    struct served_request served = {client->cache, request, NULL, NULL};
    snapshot_request_serve(&served);
    if (served.buffer && data)
        memcpy(data, served.buffer->staging->data + request->read->offset, request->read->size);
    Pb__SnapshotReply *reply = served.reply;
    served.reply = NULL;
    served_request_free(&served);
    return reply;
}

/* For a read, this node's own bytes go to `data`; another node's are yet to be received. */
static int exchange(struct snapshot_client *client, Pb__SnapshotRequest request,
                    struct step_id step, uint8_t *data, Pb__SnapshotReply **out,
                    struct error *err) {
    Pb__Step message = step_to_message(&step);
    request.step = &message;
    request.key = client->servers->key;
    Pb__SnapshotReply *reply = is_own(client) ? request_own_node(client, &request, data) : NULL;
    int r = is_own(client) ? 0 : request_other_node(client, &request, &reply, err);
    if (r == 0 && !reply)
        r = error_memory(err);
    else if (r == 0 && reply->result_case == PB__SNAPSHOT_REPLY__RESULT_FAILURE)
        r = error_from_message(reply->failure, err);
    else if (r == 0 && reply->result_case != snapshot_request_result(&request))
        r = error_set(err, -EPROTO, "its reply does not fit the request");
    if (r == 0 && out)
        *out = reply;
    else
        message_free(reply);
    return r < 0 ? fail(client, err) : 0;
}

int snapshot_client_request(struct snapshot_client *client, Pb__SnapshotRequest request,
                            struct step_id step, Pb__SnapshotReply **out, struct error *err) {
    return exchange(client, request, step, NULL, out, err);
}

int snapshot_client_describe(struct snapshot_client *client, struct step_id step, uint32_t rank,
                             Pb__SnapshotReply **reply, const Pb__SnapshotBuffer **record,
                             struct error *err) {
    Pb__DescribeBuffers describe = PB__DESCRIBE_BUFFERS__INIT;
    describe.ranks = &rank;
    describe.n_ranks = 1;
    int r =
        exchange(client, SNAPSHOT_REQUEST(DESCRIBE, describe, &describe), step, NULL, reply, err);
    if (r != 0)
        return r;
    const Pb__Inventory *inventory = (*reply)->inventory;
    if (inventory->n_snapshots && inventory->snapshots[0]->n_buffers) {
        *record = inventory->snapshots[0]->buffers[0];
        if (snapshot_buffer_size_of(*record) != UINT64_MAX)
            return 0;
    }
    error_format(err, -ENOENT, 0, "it no longer has the files of rank %u", rank);
    return fail(client, err);
}

static int request_read(struct snapshot_client *client, struct step_id step, uint32_t rank,
                        uint64_t offset, uint8_t *data, size_t size, struct error *err) {
    Pb__ReadBuffer read = PB__READ_BUFFER__INIT;
    read.rank = rank;
    read.offset = offset;
    read.size = size;
    return exchange(client, SNAPSHOT_REQUEST(READ, read, &read), step, data, NULL, err);
}

int snapshot_client_begin_read(struct snapshot_client *client, struct step_id step, uint32_t rank,
                               uint64_t offset, size_t size, struct error *err) {
    return request_read(client, step, rank, offset, NULL, size, err);
}

int snapshot_client_receive(struct snapshot_client *client, uint8_t *data, size_t size,
                            struct error *err) {
    return connection_receive(&client->connection, data, size, err) < 0 ? fail(client, err) : 0;
}

int snapshot_client_read(struct snapshot_client *client, struct step_id step, uint32_t rank,
                         uint64_t offset, uint8_t *data, size_t size, struct error *err) {
    int r = request_read(client, step, rank, offset, data, size, err);
    return r < 0 || is_own(client) ? r : snapshot_client_receive(client, data, size, err);
}
