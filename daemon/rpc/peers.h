/* How daemons find and trust each other. gRPC is started only when a job or a flag needs it. */
#pragma once

#include "daemon/rpc/link.h"
#include "daemon/rpc/rpc.h"
#include "daemon/runtime/node.h"

struct peers {
    /* Set before peers_start(). */
    struct node *node;
    rpc_handler *serve_control; /* takes the calls at --peer-listen that are not a member's */
    void *control_context;

    struct rpc *rpc;
    struct credentials credentials;
    struct rpc_server *server; /* at --peer-listen */
    struct host_port address;  /* of that server */
    TAILQ_HEAD(, job_link) links;
};

/* The methods of proto/peer.proto. A member has at most one call of each at a time. */
enum peer_method {
    PEER_PUSH,
    PEER_PULL,
    PEER_WATCH,
    PEER_METHODS,
};

extern const char *const peer_methods[PEER_METHODS];

/* Reads the TLS files, and opens --peer-listen. */
int peers_start(struct peers *peers, struct error *err);

/* No job is left. Returns true once everything has stopped. */
bool peers_stop(struct peers *peers);

/* Starts gRPC unless it is running. Returns NULL if it cannot be started. */
struct rpc *peers_rpc(struct peers *peers);

/* Connects to the daemon at HOST[:PORT], with this daemon's certificate. The caller closes the
 * channel. */
int peers_dial(struct peers *peers, const char *address, struct rpc_channel **out,
               struct error *err);

/* As certificate_expiry(), for this daemon's own. */
uint64_t peers_certificate_expiry(const struct peers *peers);

/* Lets other nodes join a job that is coordinated here, and appends the ticket that they need. */
int peers_issue_ticket(struct job_link *link, const char *host, struct buffer *ticket,
                       struct error *err);

/* Lets other nodes join with the ticket that they were given before the job was interrupted. */
int peers_reuse_ticket(struct job_link *link, const char *ticket, struct error *err);

/* The job needs its server no longer. */
void peers_leave(struct job_link *link);

/* Opens the job's uplink to a ticket or HOST[:PORT]. */
int peers_join(struct job_link *link, const char *coordinator, struct error *err);

/* How the job's other members can reach this one, outside gRPC. */
struct reach {
    const char *listen;
    const char *advertised; /* empty if the coordinator knows better */
    bool plain;             /* the job goes without TLS */
};

struct reach peers_reach(const struct job_link *link);
