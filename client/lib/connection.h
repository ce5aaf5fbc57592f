/* The socket to a daemon: finding the daemon, starting one if necessary, and the handshake. */
#pragma once

#include "common/base/text.h"
#include "common/net/frame.h"

struct connection {
    int socket;            /* a send blocks for at most `silence_ms` */
    struct remote *remote; /* NULL unless the daemon is reached over TCP */
    struct shown daemon;   /* the daemon's name in error messages */
    struct buffer ticket;
    bool coordinates; /* the daemon is the job's coordinator */

    /* The daemon's address. */
    bool over_tcp, embedded;
    struct shown tcp_address;
    struct sockaddr_un address;

    uint64_t silence_ms;
    struct frame_reader reader;
};

/* Connects and exchanges Hello and Welcome. `address` may be NULL. Sets the protocol and the
 * silence in `hello`. */
int connection_open(struct connection *connection, const char *address, bool may_start,
                    Pb__Hello *hello, struct error *err);

/* Connects to the same address again, and starts the daemon if it was an embedded one. Sends no
 * Hello. */
int connection_reopen(struct connection *connection, struct error *err);
void connection_name_node(struct connection *connection, const Pb__Welcome *welcome);

/* Waits up to `silence_ms` for the next message, which the caller frees. */
int connection_receive(struct connection *connection, Pb__FromDaemon **message, struct error *err);

/* Fills `err` for a connection that has failed with `code`. -ETIMEDOUT means that the daemon is
 * silent. */
int connection_explain_error(const struct connection *connection, int code, struct error *err);

/* Closes the descriptors that a forked child has inherited. */
void connection_drop_descriptors(struct connection *connection);

/* Ends the connection, but keeps what connection_reopen() needs. */
void connection_disconnect(struct connection *connection);
void connection_close(struct connection *connection);
