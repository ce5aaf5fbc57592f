#include "daemon/snapshot/server.h"

#include <openssl/crypto.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/net/connection.h"
#include "common/net/tcp.h"
#include "daemon/runtime/acceptor.h"
#include "daemon/snapshot/request.h"

#define REQUEST_MAX (8 * MIB)

enum {
    MAX_CONNECTIONS = 4096,
    FIRST_REQUEST_MS = 10000,
};

struct snapshot_server {
    struct acceptor acceptor;
    struct snapshot_cache *cache;
    char *host;
    uint16_t port;
    unsigned references; /* the poll's, and one for each connection */
    atomic_bool closed;
};

/* Another node's connection, and the thread that serves it. */
struct served_peer {
    struct snapshot_server *server;
    struct connection connection;
    struct buffer key;
    bool plain;
    uint64_t idle_ms;
    pthread_t thread;
    struct work ended;
};

static void snapshot_server_unref(struct snapshot_server *server) {
    if (--server->references)
        return;
    server->cache->users--;
    free(server->host);
    free(server);
}

static int serve_one(struct served_peer *peer, struct error *err) {
    struct connection *connection = &peer->connection;
    Pb__SnapshotRequest *request;
    int r = connection_receive_message(connection, &pb__snapshot_request__descriptor, REQUEST_MAX,
                                       &request, err);
    if (r < 0)
        return r;
    struct served_request served = {peer->server->cache, request, NULL, NULL};
    if (request->key.len == peer->key.count &&
        CRYPTO_memcmp(request->key.data, peer->key.at, request->key.len) == 0)
        snapshot_request_serve(&served);
    connection->silence_ms = peer->idle_ms;
    r = served.reply ? connection_send_message(connection, served.reply, err) : -EACCES;
    if (r == 0 && served.buffer) {
        const struct staging_buffer *staging = served.buffer->staging;
        const Pb__ReadBuffer *read = request->read;
        r = connection_send_file(connection,
                                 (struct span){staging->data + read->offset, read->size},
                                 staging->descriptor, read->offset, err);
    }
    served_request_free(&served);
    message_free(request);
    return r;
}

static void *serve(void *argument) {
    struct served_peer *peer = argument;
    struct tls_handshake handshake = {
        .as_server = true, .timeout_ms = SNAPSHOT_CONNECT_MS, .key = buffer_span(&peer->key)};
    struct error ignored;
    if (peer->plain || connection_secure(&peer->connection, &handshake, &ignored) == 0)
        while (serve_one(peer, &ignored) == 0)
            continue;
    connection_close(&peer->connection);
    work_submit(peer->server->cache->node->workers, &peer->ended);
    return NULL;
}

static void on_ended(struct work *work) {
    struct served_peer *peer = CONTAINER_OF(work, struct served_peer, ended);
    pthread_join(peer->thread, NULL);
    snapshot_server_unref(peer->server);
    buffer_free(&peer->key);
    free(peer);
}

static bool admit(struct snapshot_server *server, int socket) {
    const Pb__ServerList *servers = server->cache->servers;
    struct served_peer *peer =
        servers && server->references <= MAX_CONNECTIONS ? malloc(sizeof *peer) : NULL;
    if (!peer)
        return false;
    *peer = (struct served_peer){.server = server,
                                 .connection = {socket, NULL, FIRST_REQUEST_MS, &server->closed},
                                 .plain = servers->plain,
                                 .idle_ms = server->cache->owner.timeout_ms,
                                 .ended.done = on_ended};
    buffer_add(&peer->key, servers->key.data, servers->key.len);
    if (peer->key.count && thread_start(&peer->thread, serve, peer) == 0) {
        server->references++;
        return true;
    }
    buffer_free(&peer->key);
    free(peer);
    return false;
}

static void on_connection(struct acceptor *acceptor, int socket) {
    if (!admit(CONTAINER_OF(acceptor, struct snapshot_server, acceptor), socket))
        close(socket);
}

void snapshot_server_tick(struct snapshot_cache *cache) {
    if (cache->server)
        acceptor_tick(&cache->server->acceptor);
}

static int listen_in_range(const struct options *options, const char *host, uint16_t *port,
                           struct error *err) {
    int r = -EADDRINUSE;
    for (unsigned next = options->replica_ports[0];
         r == -EADDRINUSE && next <= options->replica_ports[1]; next++) {
        *port = (uint16_t)next;
        r = tcp_listen(host, port, err);
    }
    if (r == -EADDRINUSE)
        error_prefix(err, "every port of --replica-ports is taken");
    return r < 0 ? error_code(err) : r;
}

int snapshot_server_open(struct snapshot_cache *cache, const char *host, uint16_t port,
                         struct error *err) {
    if (cache->server && strcmp(cache->server->host, host) == 0)
        return 0;
    snapshot_server_close(cache);
    int socket = port ? tcp_listen(host, &port, err)
                      : listen_in_range(&cache->node->options, host, &port, err);
    if (socket < 0)
        return socket;
    struct snapshot_server *server = calloc(1, sizeof *server);
    char *own = strdup(host);
    if (!server || !own ||
        acceptor_start(&server->acceptor, &cache->node->loop, socket, on_connection) < 0) {
        close(socket);
        free(server);
        free(own);
        return error_memory(err);
    }
    cache->server = server;
    server->cache = cache;
    server->host = own;
    server->port = port;
    server->references = 1;
    cache->users++;
    return 0;
}

uint16_t snapshot_server_port(const struct snapshot_cache *cache) {
    return cache->server ? cache->server->port : 0;
}

const char *snapshot_server_host(const struct snapshot_cache *cache) {
    return cache->server ? cache->server->host : "";
}

void snapshot_server_set_list(struct snapshot_cache *cache, const Pb__ServerList *servers) {
    Pb__ServerList whole = *servers;
    whole.hosts = new_array(servers->n_hosts, sizeof *whole.hosts);
    for (size_t i = 0; whole.hosts && i < servers->n_hosts; i++)
        whole.hosts[i] = *servers->hosts[i] || !cache->coordinator_host
                             ? servers->hosts[i]
                             : (char *)cache->coordinator_host->text;
    message_free(cache->servers);
    bool valid = servers->n_hosts == servers->n_ports && servers->own < servers->n_ports;
    cache->servers = whole.hosts && valid ? message_copy(&whole) : NULL;
    cache->needs_servers = !cache->servers;
    free(whole.hosts);
}

static void on_closed(uv_handle_t *poll) {
    struct snapshot_server *server = CONTAINER_OF(poll, struct snapshot_server, acceptor.poll);
    close(server->acceptor.socket);
    snapshot_server_unref(server);
}

void snapshot_server_close(struct snapshot_cache *cache) {
    if (!cache->server)
        return;
    cache->server->closed = true;
    uv_close((uv_handle_t *)&cache->server->acceptor.poll, on_closed);
    cache->server = NULL;
}
