#include "daemon/rpc/peers.h"

#include <stdio.h>

#include "common/net/address.h"

#include "daemon/rpc/credentials.h"
#include "daemon/rpc/downlink.h"
#include "daemon/rpc/ticket.h"
#include "daemon/rpc/uplink.h"

const char *const peer_methods[PEER_METHODS] = {
    [PEER_PUSH] = "/dcpd.Peer/Push",
    [PEER_PULL] = "/dcpd.Peer/Pull",
    [PEER_WATCH] = "/dcpd.Peer/Watch",
};

/* A port and a key for one attempt, which its jobs share across interruptions. */
struct job_server {
    struct peers *peers;
    struct rpc_server *server;
    unsigned references;
};

struct rpc *peers_rpc(struct peers *peers) {
    if (!peers->rpc)
        peers->rpc = rpc_start(peers->node->workers);
    return peers->rpc;
}

static bool serve_peer(struct peers *peers, const struct job_server *only,
                       struct rpc_incoming *call, const char *method, struct span request) {
    for (enum peer_method known = 0; known < PEER_METHODS; known++) {
        if (strcmp(method, peer_methods[known]) == 0) {
            downlink_serve(peers, only, call, known, request);
            return true;
        }
    }
    return false;
}

static void serve_daemon(void *context, struct rpc_incoming *call, const char *method,
                         struct span request) {
    struct peers *peers = context;
    if (!serve_peer(peers, NULL, call, method, request))
        peers->serve_control(peers->control_context, call, method, request);
}

/* A job's own key opens that job and nothing else. */
static void serve_job(void *context, struct rpc_incoming *call, const char *method,
                      struct span request) {
    const struct job_server *server = context;
    struct error err;
    if (serve_peer(server->peers, server, call, method, request))
        return;
    error_format(&err, -ENOSYS, 0, "this address serves only one job's members");
    rpc_answer(call, NULL, &err);
}

static int serve(struct peers *peers, struct rpc_service service, struct host_port *address,
                 struct rpc_server **out, struct error *err) {
    struct shown text = show_host_port(address->host, address->port);
    struct rpc *rpc = peers_rpc(peers);
    int port = 0;
    service.address = text.text;
    int r = rpc ? rpc_serve(rpc, &service, out, &port, err) : error_memory(err);
    snprintf(address->port, sizeof address->port, "%u", (uint16_t)port);
    return r;
}

int peers_start(struct peers *peers, struct error *err) {
    const struct options *options = &peers->node->options;
    TAILQ_INIT(&peers->links);
    int r = options->tls.key ? credentials_read(&peers->credentials, &options->tls, err) : 0;
    peers->address = options->peer_listen;
    if (r < 0 || !*peers->address.host)
        return r;
    struct rpc_service service = {
        NULL, &peers->credentials, options->allowed.at, options->allowed.count, serve_daemon,
        peers};
    return serve(peers, service, &peers->address, &peers->server, err);
}

bool peers_stop(struct peers *peers) {

    rpc_server_close(peers->server);
    peers->server = NULL;
    if (peers->rpc && !rpc_stop(peers->rpc))
        return false;
    peers->rpc = NULL;
    credentials_free(&peers->credentials);
    return true;
}

static bool is_wildcard(const char *host) {
    return strcmp(host, "0.0.0.0") == 0 || strcmp(host, "::") == 0;
}

/* An interface may come up after the daemon has started. */
static int find_interface(struct job_link *link, struct error *err) {
    const char *names = link->peers->node->options.peer_interface;
    int r = names ? network_address_of(names, &link->interface_host, err) : 0;
    if (r < 0)
        error_prefix(err, "node %s", link->peers->node->name);
    return r;
}

static void note_coordinator_host(struct job_link *link, const char *host, bool own_key) {
    snprintf(link->host.text, sizeof link->host.text, "%s", host);
    link->plain = !own_key && !link->peers->credentials.key;
}

struct reach peers_reach(const struct job_link *link) {
    const struct peers *peers = link->peers;
    const char *own = peers->address.host, *chosen = link->interface_host.text;
    /* Plain text that is allowed only on loopback must not move to the interface. */
    if (*chosen && (!link->plain || link->peers->node->options.insecure_peers))
        return (struct reach){chosen, chosen, link->plain};
    if (peers->server && !host_is_loopback(own))
        return (struct reach){own, is_wildcard(own) ? "" : own, link->plain};
    return (struct reach){host_is_loopback(link->host.text) ? link->host.text : "::", "",
                          link->plain};
}

void peers_leave(struct job_link *link) {
    if (link->server && --link->server->references == 0) {
        rpc_server_close(link->server->server);
        free(link->server);
    }
    link->server = NULL;
}

/* A port of 0 in the ticket is replaced by a free one. */
static int listen_for_job(struct job_link *link, struct ticket *ticket, struct error *err) {
    const char *host = ticket->hosts.at->text;
    struct host_port listen;
    snprintf(listen.host, sizeof listen.host, "%.255s",
             host_is_loopback(host) || *link->interface_host.text ? host : "::");
    memcpy(listen.port, ticket->port, sizeof listen.port);
    if (!(link->server = malloc(sizeof *link->server)))
        return error_memory(err);
    *link->server = (struct job_server){link->peers, NULL, 1};
    struct rpc_service service = {NULL, &ticket->credentials, NULL, 0, serve_job, link->server};
    int r = serve(link->peers, service, &listen, &link->server->server, err);
    memcpy(ticket->port, listen.port, sizeof ticket->port);
    if (r < 0)
        peers_leave(link);
    return r;
}

static bool add_host(struct ticket *ticket, const char *host) {
    return vec_push(&ticket->hosts, show_text(span_of(host)));
}

/* Only a job's own certificate bears all of this node's addresses, so only then are they offered.
 */
static int open_for_members(struct job_link *link, const char *host, struct ticket *ticket,
                            struct error *err) {
    const struct peers *peers = link->peers;
    const char *served = peers->address.host;
    /* A server on loopback is for the control service; other nodes could not reach it. */
    if (peers->server && (!host_is_loopback(served) || host_is_loopback(host))) {
        memcpy(ticket->port, peers->address.port, sizeof ticket->port);
        return add_host(ticket, is_wildcard(served) ? host : served) ? 0 : error_memory(err);
    }
    bool alone = host_is_loopback(host) || *link->interface_host.text;
    if (!add_host(ticket, host) ||
        (!alone && !network_add_addresses(&ticket->hosts, TICKET_HOSTS_MAX)))
        return error_memory(err);
    snprintf(ticket->port, sizeof ticket->port, "0");
    int r = credentials_generate(&ticket->credentials, &ticket->hosts, err);
    return r < 0 ? r : listen_for_job(link, ticket, err);
}

int peers_issue_ticket(struct job_link *link, const char *host, struct buffer *text,
                       struct error *err) {
    struct ticket ticket = {.daemon = link->peers->node->id};
    struct host_port address;
    int r = find_interface(link, err);
    if (r == 0)
        r = host_port_parse(*link->interface_host.text ? link->interface_host.text : host, &address,
                            err);
    if (r == 0)
        r = open_for_members(link, address.host, &ticket, err);
    if (r == 0) {
        note_coordinator_host(link, ticket.hosts.at->text, ticket.credentials.key);
        r = ticket_write(&ticket, text, err);
    }
    ticket_free(&ticket);
    return r;
}

static bool share_server(struct job_link *link) {
    const struct job_link *earlier;
    TAILQ_FOREACH(earlier, &link->peers->links, in_peers) {
        if (earlier->server && member_is_named(earlier->member, span_of(link->member->job.name),
                                               buffer_span(&link->member->job.attempt))) {
            link->server = earlier->server;
            link->server->references++;
            return true;
        }
    }
    return false;
}

int peers_reuse_ticket(struct job_link *link, const char *text, struct error *err) {
    struct ticket ticket = {0};
    int r = ticket_read(text, &ticket, err);
    if (r == 0)
        r = find_interface(link, err);
    if (r == 0)
        note_coordinator_host(link, ticket.hosts.at->text, ticket.credentials.key);
    if (r == 0 && ticket.credentials.key && !share_server(link))
        r = listen_for_job(link, &ticket, err);
    ticket_free(&ticket);
    return r;
}

/* An address without a port gets this daemon's, since a cluster's daemons usually all use the
 * same. */
static int locate(const struct peers *peers, const char *text, struct host_port *address,
                  struct error *err) {
    int r = host_port_parse(text, address, err);
    if (r == 0 && !*address->port)
        memcpy(address->port, peers->address.port, sizeof address->port);
    return r < 0 ? r : options_check_peer(&peers->node->options, address->host, err);
}

int peers_dial(struct peers *peers, const char *text, struct rpc_channel **out, struct error *err) {
    struct host_port address;
    int r = locate(peers, text, &address, err);
    if (r < 0)
        return r;
    if (!*address.port)
        return error_set(err, -EINVAL, "give its port too, as in %s:7420", address.host);
    struct rpc *rpc = peers_rpc(peers);
    *out = rpc ? rpc_dial(rpc, show_host_port(address.host, address.port).text, &peers->credentials)
               : NULL;
    return *out ? 0 : error_memory(err);
}

uint64_t peers_certificate_expiry(const struct peers *peers) {
    const char *certificate = peers->credentials.certificate;
    return certificate ? certificate_expiry(certificate) : 0;
}

static int ticket_for_address(const struct peers *peers, const char *text, struct ticket *ticket,
                              struct error *err) {
    struct host_port address;
    int r = locate(peers, text, &address, err);
    if (r < 0)
        return r;
    if (!*address.port)
        return error_set(err, -EINVAL,
                         "the job's coordinator is on %s, but at which port? Run dcpd with "
                         "--peer-listen on every node, or hand the ranks rank 0's ticket",
                         address.host);
    memcpy(ticket->port, address.port, sizeof ticket->port);
    return add_host(ticket, address.host) ? 0 : error_memory(err);
}

int peers_join(struct job_link *link, const char *coordinator, struct error *err) {
    const struct peers *peers = link->peers;
    struct ticket ticket = {0};
    int r = is_ticket(coordinator) ? ticket_read(coordinator, &ticket, err)
                                   : ticket_for_address(peers, coordinator, &ticket, err);
    bool own_key = ticket.credentials.key;
    if (r == 0 && ticket.daemon == peers->node->id)
        r = error_set(err, -ENOENT,
                      "the ticket's attempt has ended, or has another job name or attempt");
    for (size_t i = 0; r == 0 && !own_key && i < ticket.hosts.count; i++)
        r = options_check_peer(&peers->node->options, ticket.hosts.at[i].text, err);
    if (r == 0)
        r = find_interface(link, err);
    if (r == 0) {
        note_coordinator_host(link, ticket.hosts.at->text, own_key);
        r = uplink_open(link, &ticket.hosts, ticket.port,
                        own_key ? &ticket.credentials : &peers->credentials, err);
    }
    ticket_free(&ticket);
    return r;
}
