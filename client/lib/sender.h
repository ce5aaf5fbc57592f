/* Sends messages on a connection from several threads, one frame at a time.
 *
 * A send reports no error. If it fails, it shuts the socket down, so the receiver thread sees the
 * connection end and handles every request in one place. */
#pragma once

#include <pthread.h>

#include "client/lib/daemon_socket.h"

struct sender {
    pthread_mutex_t mutex; /* no other lock is taken while this one is held */
    const struct daemon_socket *connection;
};

void sender_init(struct sender *sender, const struct daemon_socket *connection);

/* Sends a frame that is packed already, with its descriptors. */
void sender_send_frame(struct sender *sender, struct span frame, const int *descriptors,
                       size_t count);

/* `descriptor` is -1 if none goes with the message. */
void sender_send(struct sender *sender, const Pb__ToDaemon *message, int descriptor);

/* Tells the daemon that this rank cannot go on with a request. The daemon answers with an
 * outcome. */
void sender_fail_request(struct sender *sender, uint64_t request_id, const struct error *cause);
