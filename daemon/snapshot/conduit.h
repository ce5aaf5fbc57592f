/* A connection between two daemons for the bytes of snapshots. gRPC would copy each several times,
 * so this is plain TCP, or TLS under a key that the coordinator has shared. The calls block. */
#pragma once

#include <stdatomic.h>

#include "common/base/message.h"
#include "common/net/address.h"
#include "common/net/tls.h"
#include "proto/root.pb-c.h"

struct conduit {
    int socket; /* or -1 */
    struct tls *tls;
    uint64_t silence_ms;          /* the longest wait for a byte */
    const atomic_bool *cancelled; /* ends every wait */
};

/* These need the last two fields set, and the second the socket too. Both need conduit_close(). */
int conduit_dial(struct conduit *conduit, const Pb__Roster *roster, uint32_t to, struct error *err);
int conduit_accept(struct conduit *conduit, struct span key, bool plain, struct error *err);

/* `bytes` are those of the file, if that is not -1, from `offset` on. Without TLS they are sent
 * without a copy. */
int conduit_send_file(struct conduit *conduit, struct span bytes, int file, uint64_t offset,
                      struct error *err);
int conduit_receive(struct conduit *conduit, void *data, size_t size, struct error *err);

/* The caller frees a message that it receives. */
int conduit_send_message(struct conduit *conduit, const void *message, struct error *err);
int conduit_receive_message(struct conduit *conduit, const ProtobufCMessageDescriptor *type,
                            size_t most, void *out, struct error *err);

void conduit_close(struct conduit *conduit);
