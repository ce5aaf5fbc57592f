#include "client/lib/sender.h"

#include <sys/socket.h>

void sender_init(struct sender *sender, const struct daemon_socket *connection) {
    pthread_mutex_init(&sender->mutex, NULL);
    sender->connection = connection;
}

void sender_send_frame(struct sender *sender, struct span frame, const int *descriptors,
                       size_t count) {
    pthread_mutex_lock(&sender->mutex);
    if (frame_send_with(sender->connection->socket, frame, descriptors, count) < 0)
        shutdown(sender->connection->socket, SHUT_RDWR);
    pthread_mutex_unlock(&sender->mutex);
}

void sender_send(struct sender *sender, const Pb__ToDaemon *message, int descriptor) {
    struct error ignored;
    pthread_mutex_lock(&sender->mutex);
    if (frame_send(sender->connection->socket, message, descriptor, &ignored) < 0)
        shutdown(sender->connection->socket, SHUT_RDWR);
    pthread_mutex_unlock(&sender->mutex);
}

void sender_fail_request(struct sender *sender, uint64_t request_id, const struct error *cause) {
    Pb__Failure failure = error_to_message(cause);
    sender_send(sender, TO_DAEMON(request_id, FAILURE, failure, &failure), -1);
}
