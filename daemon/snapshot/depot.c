#include "daemon/snapshot/depot.h"

#include <openssl/crypto.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/net/tcp.h"
#include "daemon/io/acceptor.h"
#include "daemon/snapshot/conduit.h"

#define ASK_MAX (8 * MIB)

enum {
    MAX_CONNECTIONS = 4096,
    FIRST_ASK_MS = 10000,
};

struct depot {
    struct acceptor acceptor;
    struct vault *vault;
    char *host;
    uint16_t port;
    unsigned references; /* the poll's, and one for each connection */
    atomic_bool closed;
};

struct connection {
    struct depot *depot;
    struct conduit conduit;
    struct buffer key;
    bool plain;
    uint64_t idle_ms;
    pthread_t thread;
    struct work ended;
};

static void depot_unref(struct depot *depot) {
    if (--depot->references)
        return;
    depot->vault->busy--;
    free(depot->host);
    free(depot);
}

static int serve_one(struct connection *connection, struct error *err) {
    struct conduit *conduit = &connection->conduit;
    Pb__Ask *ask;
    int r = conduit_receive_message(conduit, &pb__ask__descriptor, ASK_MAX, &ask, err);
    if (r < 0)
        return r;
    struct errand errand = {connection->depot->vault, ask, NULL, NULL};
    if (ask->key.len == connection->key.count &&
        CRYPTO_memcmp(ask->key.data, connection->key.at, ask->key.len) == 0)
        errand_run(&errand);
    conduit->silence_ms = connection->idle_ms;
    r = errand.answer ? conduit_send_message(conduit, errand.answer, err) : -EACCES;
    if (r == 0 && errand.piece)
        r = conduit_send_file(conduit,
                              (struct span){errand.piece->staging->data + ask->offset, ask->size},
                              errand.piece->staging->descriptor, ask->offset, err);
    errand_end(&errand);
    message_free(ask);
    return r;
}

static void *serve(void *argument) {
    struct connection *connection = argument;
    struct error ignored;
    if (conduit_accept(&connection->conduit, buffer_span(&connection->key), connection->plain,
                       &ignored) == 0)
        while (serve_one(connection, &ignored) == 0)
            continue;
    conduit_close(&connection->conduit);
    work_submit(connection->depot->vault->daemon->workers, &connection->ended);
    return NULL;
}

static void on_ended(struct work *work) {
    struct connection *connection = CONTAINER_OF(work, struct connection, ended);
    pthread_join(connection->thread, NULL);
    depot_unref(connection->depot);
    buffer_free(&connection->key);
    free(connection);
}

static bool admit(struct depot *depot, int socket) {
    const Pb__Roster *roster = depot->vault->roster;
    struct connection *connection =
        roster && depot->references <= MAX_CONNECTIONS ? malloc(sizeof *connection) : NULL;
    if (!connection)
        return false;
    *connection = (struct connection){.depot = depot,
                                      .conduit = {socket, NULL, FIRST_ASK_MS, &depot->closed},
                                      .plain = roster->plain,
                                      .idle_ms = depot->vault->tenant.timeout_ms,
                                      .ended.done = on_ended};
    buffer_add(&connection->key, roster->key.data, roster->key.len);
    if (connection->key.count && thread_start(&connection->thread, serve, connection) == 0) {
        depot->references++;
        return true;
    }
    buffer_free(&connection->key);
    free(connection);
    return false;
}

static void on_connection(struct acceptor *acceptor, int socket) {
    if (!admit(CONTAINER_OF(acceptor, struct depot, acceptor), socket))
        close(socket);
}

void depot_tick(struct vault *vault) {
    if (vault->depot)
        acceptor_tick(&vault->depot->acceptor);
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

int depot_open(struct vault *vault, const char *host, uint16_t port, struct error *err) {
    if (vault->depot && strcmp(vault->depot->host, host) == 0)
        return 0;
    depot_close(vault);
    int socket = port ? tcp_listen(host, &port, err)
                      : listen_in_range(&vault->daemon->options, host, &port, err);
    if (socket < 0)
        return socket;
    struct depot *depot = calloc(1, sizeof *depot);
    char *own = strdup(host);
    if (!depot || !own ||
        acceptor_start(&depot->acceptor, &vault->daemon->loop, socket, on_connection) < 0) {
        close(socket);
        free(depot);
        free(own);
        return error_memory(err);
    }
    vault->depot = depot;
    depot->vault = vault;
    depot->host = own;
    depot->port = port;
    depot->references = 1;
    vault->busy++;
    return 0;
}

uint16_t depot_port(const struct vault *vault) {
    return vault->depot ? vault->depot->port : 0;
}

const char *depot_host(const struct vault *vault) {
    return vault->depot ? vault->depot->host : "";
}

void depot_set_roster(struct vault *vault, const Pb__Roster *roster) {
    Pb__Roster whole = *roster;
    whole.hosts = new_array(roster->n_hosts, sizeof *whole.hosts);
    for (size_t i = 0; whole.hosts && i < roster->n_hosts; i++)
        whole.hosts[i] =
            *roster->hosts[i] || !vault->job ? roster->hosts[i] : vault->job->host.text;
    message_free(vault->roster);
    bool sound = roster->n_hosts == roster->n_ports && roster->own < roster->n_ports;
    vault->roster = whole.hosts && sound ? message_copy(&whole) : NULL;
    vault->roster_due = !vault->roster;
    free(whole.hosts);
}

static void on_closed(uv_handle_t *poll) {
    struct depot *depot = CONTAINER_OF(poll, struct depot, acceptor.poll);
    close(depot->acceptor.socket);
    depot_unref(depot);
}

void depot_close(struct vault *vault) {
    if (!vault->depot)
        return;
    vault->depot->closed = true;
    uv_close((uv_handle_t *)&vault->depot->acceptor.poll, on_closed);
    vault->depot = NULL;
}
