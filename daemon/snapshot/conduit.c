#include "daemon/snapshot/conduit.h"

#include <poll.h>
#include <stdio.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/net/frame.h"
#include "common/net/tcp.h"

enum {
    SLICE_MS = 100,
    /* A node that is gone answers nothing, and a flush asks every node. */
    CONNECT_MS = 5000,
};

static int await(const struct conduit *conduit, short events, uint64_t most_ms) {
    for (uint64_t waited_ms = 0; waited_ms < most_ms && !*conduit->cancelled; waited_ms += SLICE_MS)
        if (poll(&(struct pollfd){conduit->socket, events, 0}, 1, SLICE_MS) != 0)
            return 0;
    return *conduit->cancelled ? -ECANCELED : -ETIMEDOUT;
}

static int connect_to(struct conduit *conduit, const struct addrinfo *address) {
    int r = tcp_socket(address), failure = 0;
    if (r < 0)
        return r;
    conduit->socket = r;
    r = connect(r, address->ai_addr, address->ai_addrlen) < 0 ? -errno : 0;
    if (r == -EINPROGRESS &&
        (r = await(conduit, POLLOUT, MIN(conduit->silence_ms, CONNECT_MS))) == 0)
        getsockopt(conduit->socket, SOL_SOCKET, SO_ERROR, &failure, &(socklen_t){sizeof failure});
    if (r < 0 || failure)
        conduit_close(conduit);
    return r < 0 ? r : -failure;
}

static int secure(struct conduit *conduit, bool as_server, struct span key, struct error *err) {
    return tls_open_shared(conduit->socket, as_server, key, MIN(conduit->silence_ms, CONNECT_MS),
                           &conduit->tls, err);
}

int conduit_dial(struct conduit *conduit, const Pb__Roster *roster, uint32_t to,
                 struct error *err) {
    if (!roster || to >= roster->n_ports || !roster->ports[to])
        return error_set(err, -ENXIO, "it serves no snapshots");
    struct addrinfo *found;
    int r = tcp_resolve(roster->hosts[to], (uint16_t)roster->ports[to], &found, err);
    if (r < 0)
        return r;
    r = -ECONNREFUSED;
    for (const struct addrinfo *at = found; at && r < 0; at = at->ai_next)
        r = connect_to(conduit, at);
    freeaddrinfo(found);
    if (r < 0)
        return error_set(err, r, "connecting: %s", strerror(-r));
    return roster->plain ? 0 : secure(conduit, false, from_binary(roster->key), err);
}

int conduit_accept(struct conduit *conduit, struct span key, bool plain, struct error *err) {
    return plain ? 0 : secure(conduit, true, key, err);
}

struct cargo {
    uint8_t *data;
    size_t size;
    bool sending;
    int file; /* that the data is mapped from, or -1 */
    off_t offset;
};

static ssize_t move_some(const struct conduit *conduit, struct cargo *cargo, struct error *err) {
    if (conduit->tls)
        return cargo->sending
                   ? tls_write(conduit->tls, (struct span){cargo->data, cargo->size}, err)
                   : tls_read(conduit->tls, cargo->data, cargo->size, err);
    ssize_t r = cargo->file >= 0
                    ? sendfile(conduit->socket, cargo->file, &cargo->offset, cargo->size)
                : cargo->sending ? send(conduit->socket, cargo->data, cargo->size, 0)
                                 : recv(conduit->socket, cargo->data, cargo->size, 0);
    if (r > 0 || (r < 0 && (errno == EAGAIN || errno == EINTR)))
        return r > 0 ? r : -EAGAIN;
    return error_set(err, -ECONNRESET, "the connection has ended");
}

static int move(const struct conduit *conduit, struct cargo cargo, struct error *err) {
    while (cargo.size) {
        ssize_t r = *conduit->cancelled ? -EAGAIN : move_some(conduit, &cargo, err);
        if (r == -EAGAIN &&
            (r = await(conduit, cargo.sending ? POLLOUT : POLLIN, conduit->silence_ms)) < 0)
            return error_set(err, (int)r, "it has been silent for %s",
                             show_duration(conduit->silence_ms).text);
        if (r < 0)
            return (int)r;
        cargo.data += r;
        cargo.size -= (size_t)r;
    }
    return 0;
}

int conduit_send_file(struct conduit *conduit, struct span bytes, int file, uint64_t offset,
                      struct error *err) {
    return move(conduit,
                (struct cargo){(uint8_t *)bytes.data, bytes.size, true, file, (off_t)offset}, err);
}

int conduit_receive(struct conduit *conduit, void *data, size_t size, struct error *err) {
    return move(conduit, (struct cargo){data, size, false, -1, 0}, err);
}

int conduit_send_message(struct conduit *conduit, const void *message, struct error *err) {
    struct buffer frame = {0};
    int r = frame_pack(message, &frame, err);
    if (r == 0)
        r = conduit_send_file(conduit, buffer_span(&frame), -1, 0, err);
    buffer_free(&frame);
    return r;
}

int conduit_receive_message(struct conduit *conduit, const ProtobufCMessageDescriptor *type,
                            size_t most, void *out, struct error *err) {
    uint32_t size = 0;
    int r = conduit_receive(conduit, &size, sizeof size, err);
    if (r < 0)
        return r;
    uint8_t *bytes = size <= most ? new_array(size, 1) : NULL;
    void *message = NULL;
    if (bytes && (r = conduit_receive(conduit, bytes, size, err)) == 0)
        message = message_unpack(type, (struct span){bytes, size});
    if (r == 0 && !message)
        r = size <= most && errno == ENOMEM ? error_memory(err)
                                            : error_set(err, -EPROTO, "a message is malformed");
    free(bytes);
    memcpy(out, &message, sizeof message);
    return r;
}

void conduit_close(struct conduit *conduit) {
    tls_close(conduit->tls);
    if (conduit->socket >= 0)
        close(conduit->socket);
    conduit->tls = NULL;
    conduit->socket = -1;
}
