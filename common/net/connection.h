/* A TCP connection, with or without TLS. Every connection that is not gRPC's is one of these: those
 * of trainers on TCP, and those between snapshot servers, whose bytes gRPC would copy several
 * times. The socket is non-blocking. A thread that uses one must block SIGPIPE. */
#pragma once

#include <stdatomic.h>

#include "common/base/message.h"
#include "common/net/tls.h"

struct connection {
    int socket;                   /* or -1 */
    struct tls *tls;              /* NULL for plain text */
    uint64_t silence_ms;          /* the longest wait for a byte */
    const atomic_bool *cancelled; /* ends every wait; may be NULL */
};

/* Tries each of the host's addresses for up to `timeout_ms`. The connection's socket must be -1. */
int connection_dial(struct connection *connection, const char *host, uint16_t port,
                    uint64_t timeout_ms, struct error *err);

/* Makes the TLS handshake. */
int connection_secure(struct connection *connection, const struct tls_handshake *handshake,
                      struct error *err);

/* The two functions below never wait. They return a number of bytes, -EAGAIN, or an error. */
ssize_t connection_read_some(const struct connection *connection, void *data, size_t size,
                             struct error *err);
ssize_t connection_write_some(const struct connection *connection, struct span data,
                              struct error *err);

/* The rest wait until all bytes have been moved. */

int connection_receive(const struct connection *connection, void *data, size_t size,
                       struct error *err);

/* `bytes` are mapped from `file` at `offset`, so that without TLS they are sent without a copy. */
int connection_send_file(const struct connection *connection, struct span bytes, int file,
                         uint64_t offset, struct error *err);

/* The two functions below send and receive one frame. The caller frees the message that it
 * receives, which is at most `most` bytes long, with message_free(). */
int connection_send_message(const struct connection *connection, const void *message,
                            struct error *err);
int connection_receive_message(const struct connection *connection,
                               const ProtobufCMessageDescriptor *type, size_t most, void *out,
                               struct error *err);

void connection_close(struct connection *connection);
