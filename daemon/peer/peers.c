#include "daemon/peer/peers.h"

#include <stdio.h>

#include "daemon/peer/control.h"
#include "daemon/peer/downlink.h"
#include "daemon/peer/keys.h"
#include "daemon/peer/uplink.h"
#include "proto/address.h"
#include "proto/peer.pb-c.h"

#define TICKET_PREFIX "dcpd:"

const char *const peer_methods[PEER_METHODS] = {
    [PEER_PUSH] = "/dcpd.Peer/Push",
    [PEER_PULL] = "/dcpd.Peer/Pull",
    [PEER_WATCH] = "/dcpd.Peer/Watch",
};

struct peers {
    struct rpc *rpc;
    struct credentials credentials;
    struct rpc_server *server;
    struct host_port address; /* of the server */
};

/* A port and a key for one attempt, which its jobs share across interruptions. */
struct job_server {
    struct daemon *daemon;
    struct rpc_server *server;
    unsigned references;
};

struct rpc *peers_rpc(struct daemon *daemon) {
    if (!daemon->peers->rpc)
        daemon->peers->rpc = rpc_start(daemon->workers);
    return daemon->peers->rpc;
}

static bool serve_peer(struct daemon *daemon, const struct job_server *only,
                       struct rpc_incoming *call, const char *method, struct span request) {
    for (enum peer_method known = 0; known < PEER_METHODS; known++) {
        if (strcmp(method, peer_methods[known]) == 0) {
            downlink_serve(daemon, only, call, known, request);
            return true;
        }
    }
    return false;
}

static void serve_daemon(void *daemon, struct rpc_incoming *call, const char *method,
                         struct span request) {
    if (!serve_peer(daemon, NULL, call, method, request))
        control_serve(daemon, call, method, request);
}

/* A job's own key opens that job and nothing else. */
static void serve_job(void *context, struct rpc_incoming *call, const char *method,
                      struct span request) {
    const struct job_server *server = context;
    struct error err;
    if (serve_peer(server->daemon, server, call, method, request))
        return;
    error_format(&err, -ENOSYS, 0, "this address serves only one job's members");
    rpc_answer(call, NULL, &err);
}

static int serve(struct daemon *daemon, struct rpc_service service, struct host_port *address,
                 struct rpc_server **out, struct error *err) {
    struct shown text = show_host_port(address->host, address->port);
    struct rpc *rpc = peers_rpc(daemon);
    int port = 0;
    service.address = text.text;
    int r = rpc ? rpc_serve(rpc, &service, out, &port, err) : error_memory(err);
    snprintf(address->port, sizeof address->port, "%u", (uint16_t)port);
    return r;
}

int peers_start(struct daemon *daemon, struct error *err) {
    const struct options *options = &daemon->options;
    struct peers *peers = daemon->peers = calloc(1, sizeof *peers);
    if (!peers)
        return error_memory(err);
    int r = options->tls.key ? credentials_read(&peers->credentials, &options->tls, err) : 0;
    peers->address = options->peer_listen;
    if (r < 0 || !*peers->address.host)
        return r;
    struct rpc_service service = {
        NULL,  &peers->credentials, options->allowed.at, options->allowed.count, serve_daemon,
        daemon};
    return serve(daemon, service, &peers->address, &peers->server, err);
}

bool peers_stop(struct daemon *daemon) {
    struct peers *peers = daemon->peers;
    if (!peers)
        return true;
    rpc_server_close(peers->server);
    peers->server = NULL;
    if (peers->rpc && !rpc_stop(peers->rpc))
        return false;
    credentials_free(&peers->credentials);
    free(peers);
    daemon->peers = NULL;
    return true;
}

static bool is_wildcard(const char *host) {
    return strcmp(host, "0.0.0.0") == 0 || strcmp(host, "::") == 0;
}

static void note_meeting(struct job *job, const char *host, bool own_key) {
    snprintf(job->host.text, sizeof job->host.text, "%s", host);
    job->plain = !own_key && !job->daemon->peers->credentials.key;
}

struct reach peers_reach(const struct job *job) {
    const struct peers *peers = job->daemon->peers;
    const char *own = peers->address.host;
    if (peers->server && !host_is_loopback(own))
        return (struct reach){own, is_wildcard(own) ? "" : own, job->plain};
    return (struct reach){host_is_loopback(job->host.text) ? job->host.text : "::", "", job->plain};
}

void peers_leave(struct job *job) {
    if (job->server && --job->server->references == 0) {
        rpc_server_close(job->server->server);
        free(job->server);
    }
    job->server = NULL;
}

/* Port 0 is replaced by a free one. */
static int listen_for_job(struct job *job, struct host_port *address, const struct credentials *own,
                          struct error *err) {
    struct host_port listen = *address;
    if (!host_is_loopback(address->host))
        snprintf(listen.host, sizeof listen.host, "::");
    if (!(job->server = malloc(sizeof *job->server)))
        return error_memory(err);
    *job->server = (struct job_server){job->daemon, NULL, 1};
    int r = serve(job->daemon, (struct rpc_service){NULL, own, NULL, 0, serve_job, job->server},
                  &listen, &job->server->server, err);
    memcpy(address->port, listen.port, sizeof address->port);
    if (r < 0)
        peers_leave(job);
    return r;
}

int peers_invite(struct job *job, const char *host, struct buffer *text, struct error *err) {
    const struct peers *peers = job->daemon->peers;
    struct credentials made = {0};
    struct host_port address;
    int r = host_port_parse(host, &address, err);
    /* A server on loopback is for the control service; other nodes could not reach it. */
    if (r == 0 && peers->server &&
        (!host_is_loopback(peers->address.host) || host_is_loopback(address.host))) {
        if (!is_wildcard(peers->address.host))
            address = peers->address;
        memcpy(address.port, peers->address.port, sizeof address.port);
    } else if (r == 0 && (r = credentials_generate(&made, address.host, err)) == 0) {
        snprintf(address.port, sizeof address.port, "0");
        r = listen_for_job(job, &address, &made, err);
    }
    if (r == 0) {
        note_meeting(job, address.host, made.key);
        struct shown shown = show_host_port(address.host, address.port);
        Dcpd__Ticket ticket = {PROTOBUF_C_MESSAGE_INIT(&dcpd__ticket__descriptor), job->daemon->id,
                               shown.text, made.certificate, made.key};
        struct buffer packed = {0};
        message_pack(&ticket, &packed);
        buffer_print(text, TICKET_PREFIX);
        for (size_t i = 0; i < packed.count; i++)
            buffer_print(text, "%02x", packed.at[i]);
        r = packed.failed || text->failed ? error_memory(err) : 0;
        buffer_free(&packed);
    }
    credentials_free(&made);
    return r;
}

static Dcpd__Ticket *read_ticket(const char *text) {
    struct buffer bytes = {0};
    for (; text[0] && text[1]; text += 2) {
        uint8_t byte = (uint8_t)strtoul((char[]){text[0], text[1], '\0'}, NULL, 16);
        buffer_add(&bytes, &byte, 1);
    }
    Dcpd__Ticket *ticket =
        bytes.failed ? NULL : message_unpack(&dcpd__ticket__descriptor, buffer_span(&bytes));
    buffer_free(&bytes);
    return ticket;
}

static bool share_server(struct job *job) {
    const struct job *earlier;
    TAILQ_FOREACH(earlier, &job->daemon->jobs, link) {
        if (earlier->server &&
            job_is_named(earlier, span_of(job->name), buffer_span(&job->attempt))) {
            job->server = earlier->server;
            job->server->references++;
            return true;
        }
    }
    return false;
}

int peers_invite_again(struct job *job, const char *text, struct error *err) {
    Dcpd__Ticket *ticket =
        strlen(text) > strlen(TICKET_PREFIX) ? read_ticket(text + strlen(TICKET_PREFIX)) : NULL;
    if (!ticket)
        return error_set(err, -EINVAL, "the coordinator's ticket is damaged");
    struct credentials own = {ticket->certificate, ticket->certificate, ticket->key};
    struct host_port address;
    int r = host_port_parse(ticket->address, &address, err);
    if (r == 0)
        note_meeting(job, address.host, *ticket->key);
    if (r == 0 && *ticket->key && !share_server(job))
        r = listen_for_job(job, &address, &own, err);
    message_free(ticket);
    return r;
}

/* The services of a cluster are taken to listen on one port. */
static int locate(const struct daemon *daemon, const char *text, bool own_key,
                  struct host_port *address, struct error *err) {
    int r = host_port_parse(text, address, err);
    if (r == 0 && !*address->port)
        memcpy(address->port, daemon->peers->address.port, sizeof address->port);
    return r < 0 || own_key ? r : options_check_peer(&daemon->options, address->host, err);
}

int peers_dial(struct daemon *daemon, const char *text, struct rpc_channel **out,
               struct error *err) {
    struct host_port address;
    int r = locate(daemon, text, false, &address, err);
    if (r < 0)
        return r;
    if (!*address.port)
        return error_set(err, -EINVAL, "give its port too, as in %s:7420", address.host);
    struct rpc *rpc = peers_rpc(daemon);
    *out = rpc ? rpc_dial(rpc, show_host_port(address.host, address.port).text,
                          &daemon->peers->credentials)
               : NULL;
    return *out ? 0 : error_memory(err);
}

uint64_t peers_certificate_expiry(const struct daemon *daemon) {
    const char *certificate = daemon->peers ? daemon->peers->credentials.certificate : NULL;
    return certificate ? certificate_expiry(certificate) : 0;
}

static int join_at(struct job *job, const char *text, const struct credentials *own,
                   struct error *err) {
    struct host_port address;
    int r = locate(job->daemon, text, own, &address, err);
    if (r < 0)
        return r;
    if (!*address.port)
        return error_set(err, -EINVAL,
                         "the job's coordinator is on %s, but at which port? Run dcpd with "
                         "--peer-listen on every node, or hand the ranks rank 0's ticket",
                         address.host);
    note_meeting(job, address.host, own);
    return uplink_open(job, show_host_port(address.host, address.port).text,
                       own ? own : &job->daemon->peers->credentials, err);
}

int peers_join(struct job *job, const char *coordinator, struct error *err) {
    size_t prefix = strlen(TICKET_PREFIX);
    /* A ticket is far longer than a port, so a host may be called dcpd. */
    if (strncmp(coordinator, TICKET_PREFIX, prefix) != 0 || strlen(coordinator) <= prefix + 5)
        return join_at(job, coordinator, NULL, err);
    Dcpd__Ticket *ticket = read_ticket(coordinator + prefix);
    if (!ticket)
        return error_set(err, -EINVAL, "the coordinator's ticket is damaged");
    struct credentials own = {ticket->certificate, ticket->certificate, ticket->key};
    int r = ticket->daemon == job->daemon->id
                ? error_set(err, -ENOENT,
                            "the ticket's attempt has ended, or has another job name or attempt")
                : join_at(job, ticket->address, *ticket->key ? &own : NULL, err);
    message_free(ticket);
    return r;
}
