#include "common/net/connection.h"

#include <poll.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "common/net/frame.h"
#include "common/net/tcp.h"

/* How often a wait looks whether it has been cancelled. */
enum {
    SLICE_MS = 100
};

static bool is_cancelled(const struct connection *connection) {
    return connection->cancelled && *connection->cancelled;
}

static int await(const struct connection *connection, short events, uint64_t most_ms) {
    for (uint64_t waited_ms = 0; waited_ms < most_ms && !is_cancelled(connection);
         waited_ms += SLICE_MS)
        if (poll(&(struct pollfd){connection->socket, events, 0}, 1, SLICE_MS) > 0)
            return 0;
    return is_cancelled(connection) ? -ECANCELED : -ETIMEDOUT;
}

static int connect_to(struct connection *connection, const struct addrinfo *address,
                      uint64_t timeout_ms) {
    int r = tcp_socket(address), failure = 0;
    if (r < 0)
        return r;
    connection->socket = r;
    r = connect(r, address->ai_addr, address->ai_addrlen) < 0 ? -errno : 0;
    if (r == -EINPROGRESS && (r = await(connection, POLLOUT, timeout_ms)) == 0)
        getsockopt(connection->socket, SOL_SOCKET, SO_ERROR, &failure,
                   &(socklen_t){sizeof failure});
    if (r < 0 || failure)
        connection_close(connection);
    return r < 0 ? r : -failure;
}

int connection_dial(struct connection *connection, const char *host, uint16_t port,
                    uint64_t timeout_ms, struct error *err) {
    struct addrinfo *found;
    int r = tcp_resolve(host, port, &found, err);
    if (r < 0)
        return r;
    r = -ECONNREFUSED;
    for (const struct addrinfo *at = found; at && r < 0; at = at->ai_next)
        r = connect_to(connection, at, timeout_ms);
    freeaddrinfo(found);
    return r < 0 ? error_set(err, r, "connecting: %s", strerror(-r)) : 0;
}

int connection_secure(struct connection *connection, const struct tls_handshake *handshake,
                      struct error *err) {
    return tls_open(connection->socket, handshake, &connection->tls, err);
}

/* Takes the result of a system call that has moved bytes. */
static ssize_t check_moved(ssize_t moved, struct error *err) {
    if (moved > 0)
        return moved;
    if (moved < 0 && (errno == EAGAIN || errno == EINTR))
        return -EAGAIN;
    return error_set(err, -ECONNRESET, "the connection has ended");
}

ssize_t connection_read_some(const struct connection *connection, void *data, size_t size,
                             struct error *err) {
    return connection->tls ? tls_read(connection->tls, data, size, err)
                           : check_moved(recv(connection->socket, data, size, 0), err);
}

ssize_t connection_write_some(const struct connection *connection, struct span data,
                              struct error *err) {
    return connection->tls ? tls_write(connection->tls, data, err)
                           : check_moved(send(connection->socket, data.data, data.size, 0), err);
}

/* The bytes that are still to be moved. */
struct remainder {
    uint8_t *data;
    size_t size;
    bool sending;
    int file; /* that the data is mapped from, or -1 */
    off_t offset;
};

static ssize_t move_some(const struct connection *connection, struct remainder *rest,
                         struct error *err) {
    if (!rest->sending)
        return connection_read_some(connection, rest->data, rest->size, err);
    if (connection->tls || rest->file < 0)
        return connection_write_some(connection, (struct span){rest->data, rest->size}, err);
    return check_moved(sendfile(connection->socket, rest->file, &rest->offset, rest->size), err);
}

static int move_all(const struct connection *connection, struct remainder rest, struct error *err) {
    while (rest.size) {
        ssize_t r = is_cancelled(connection) ? -EAGAIN : move_some(connection, &rest, err);
        if (r == -EAGAIN &&
            (r = await(connection, rest.sending ? POLLOUT : POLLIN, connection->silence_ms)) < 0)
            return error_set(err, (int)r, "it has been silent for %s",
                             show_duration(connection->silence_ms).text);
        if (r < 0)
            return (int)r;
        rest.data += r;
        rest.size -= (size_t)r;
    }
    return 0;
}

int connection_send_file(const struct connection *connection, struct span bytes, int file,
                         uint64_t offset, struct error *err) {
    return move_all(
        connection,
        (struct remainder){(uint8_t *)bytes.data, bytes.size, true, file, (off_t)offset}, err);
}

int connection_receive(const struct connection *connection, void *data, size_t size,
                       struct error *err) {
    return move_all(connection, (struct remainder){data, size, false, -1, 0}, err);
}

int connection_send_message(const struct connection *connection, const void *message,
                            struct error *err) {
    struct buffer frame = {0};
    int r = frame_pack(message, &frame, err);
    if (r == 0)
        r = connection_send_file(connection, buffer_span(&frame), -1, 0, err);
    buffer_free(&frame);
    return r;
}

int connection_receive_message(const struct connection *connection,
                               const ProtobufCMessageDescriptor *type, size_t most, void *out,
                               struct error *err) {
    uint32_t size = 0;
    int r = connection_receive(connection, &size, sizeof size, err);
    if (r < 0)
        return r;
    uint8_t *bytes = size <= most ? new_array(size, 1) : NULL;
    void *message = NULL;
    if (bytes && (r = connection_receive(connection, bytes, size, err)) == 0)
        message = message_unpack(type, (struct span){bytes, size});
    if (r == 0 && !message)
        r = size <= most && errno == ENOMEM ? error_memory(err)
                                            : error_set(err, -EPROTO, "a message is malformed");
    free(bytes);
    memcpy(out, &message, sizeof message);
    return r;
}

void connection_close(struct connection *connection) {
    tls_close(connection->tls);
    if (connection->socket >= 0)
        close(connection->socket);
    connection->tls = NULL;
    connection->socket = -1;
}
