/* The socket to a daemon: finding the daemon, starting one if necessary, and the handshake. */
#pragma once

#include "common/base/text.h"
#include "common/net/frame.h"

struct daemon_socket {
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
int daemon_socket_open(struct daemon_socket *connection, const char *address, bool may_start,
                       Pb__Hello *hello, struct error *err);

/* Connects to the same address again, and starts the daemon if it was an embedded one. Sends no
 * Hello. */
int daemon_socket_reopen(struct daemon_socket *connection, struct error *err);
void daemon_socket_name_node(struct daemon_socket *connection, const Pb__Welcome *welcome);

/* Waits up to `silence_ms` for the next message, which the caller frees. */
int daemon_socket_receive(struct daemon_socket *connection, Pb__FromDaemon **message,
                          struct error *err);

/* Fills `err` for a connection that has failed with `code`. -ETIMEDOUT means that the daemon is
 * silent. */
int daemon_socket_explain_error(const struct daemon_socket *connection, int code,
                                struct error *err);

/* Closes the descriptors that a forked child has inherited. */
void daemon_socket_drop_descriptors(struct daemon_socket *connection);

/* Ends the connection, but keeps what daemon_socket_reopen() needs. */
void daemon_socket_disconnect(struct daemon_socket *connection);
void daemon_socket_close(struct daemon_socket *connection);
