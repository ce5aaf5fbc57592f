#include "daemon/runtime/channel.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

/* Once a peer has this much unread, nothing more is read from it until it catches up. */
#define BACKLOG_MAX (16 * MIB)

struct outgoing {
    struct buffer bytes;
    size_t sent;
    int descriptor;
    TAILQ_ENTRY(outgoing) link;
};

struct channel {
    uv_poll_t poll;
    int socket, events;
    const struct channel_calls *calls;
    void *context;
    struct frame_reader reader;
    TAILQ_HEAD(, outgoing) queue;
    size_t backlog;
    int send_error;
    bool closed;
};

static void on_event(uv_poll_t *poll, int status, int events);

static void drop_first(struct channel *channel) {
    struct outgoing *first = TAILQ_FIRST(&channel->queue);
    TAILQ_REMOVE(&channel->queue, first, link);
    channel->backlog -= first->bytes.count;
    if (first->descriptor >= 0)
        close(first->descriptor);
    buffer_free(&first->bytes);
    free(first);
}

/* Shutting the socket down makes the loop report it as ended, after what is left to read. */
static void fail_sending(struct channel *channel, int code) {
    if (!channel->send_error)
        channel->send_error = code;
    shutdown(channel->socket, SHUT_RDWR);
}

static void flush(struct channel *channel) {
    for (struct outgoing *first; (first = TAILQ_FIRST(&channel->queue));) {
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it does not follow TAILQ_REMOVE. */
        struct span rest = {first->bytes.at + first->sent, first->bytes.count - first->sent};
        ssize_t sent = frame_send_some(channel->socket, rest, first->sent ? -1 : first->descriptor);
        if (sent == -EAGAIN)
            break;
        if (sent < 0)
            fail_sending(channel, (int)sent);
        if (sent < 0 || (first->sent += (size_t)sent) == first->bytes.count)
            drop_first(channel);
    }
    int events = (channel->backlog < BACKLOG_MAX ? UV_READABLE : 0) |
                 (TAILQ_EMPTY(&channel->queue) ? 0 : UV_WRITABLE);
    if (events != channel->events)
        uv_poll_start(&channel->poll, channel->events = events, on_event);
}

static int receive(struct channel *channel) {
    int r = frame_receive(&channel->reader, channel->socket);
    void *message;
    while (r >= 0 && !channel->closed &&
           (r = frame_next(&channel->reader, &pb__to_daemon__descriptor, &message)) > 0)
        channel->calls->message(channel->context, message);
    return r == -EAGAIN ? 0 : r;
}

static void on_event(uv_poll_t *poll, int status, int events) {
    struct channel *channel = poll->data;
    int r = 0;
    if (status < 0) {
        /* A peer that dies with messages unread resets the socket. The messages that it sent before
         * are still delivered. */
        struct pollfd readable = {channel->socket, POLLIN, 0};
        while (!channel->closed && r >= 0 && ppoll(&readable, 1, &(struct timespec){0}, NULL) > 0)
            r = receive(channel);
        r = -ECONNRESET;
    } else {
        if (events & UV_WRITABLE)
            flush(channel);
        if (events & UV_READABLE)
            r = receive(channel);
    }
    if (r < 0 && !channel->closed)
        channel->calls->broken(channel->context, channel->send_error ? channel->send_error : r);
}

struct channel *channel_open(uv_loop_t *loop, int socket, const struct channel_calls *calls,
                             void *context) {
    struct channel *channel = calloc(1, sizeof *channel);
    if (!channel || uv_poll_init(loop, &channel->poll, socket) < 0) {
        free(channel);
        close(socket);
        return NULL;
    }
    channel->poll.data = channel;
    channel->socket = socket;
    channel->calls = calls;
    channel->context = context;
    TAILQ_INIT(&channel->queue);
    flush(channel);
    return channel;
}

void channel_send(struct channel *channel, const Pb__FromDaemon *message, int descriptor) {
    if (channel->send_error)
        return;
    struct outgoing *next = calloc(1, sizeof *next);
    if (!next) {
        fail_sending(channel, -ENOMEM);
        return;
    }
    struct error err;
    int r = frame_pack(message, &next->bytes, &err);
    next->descriptor = descriptor < 0 ? -1 : fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (r < 0 || (descriptor >= 0 && next->descriptor < 0))
        fail_sending(channel, r < 0 ? r : -errno);
    channel->backlog += next->bytes.count;
    TAILQ_INSERT_TAIL(&channel->queue, next, link);
    flush(channel);
}

int channel_take_descriptor(struct channel *channel) {
    return frame_take_descriptor(&channel->reader);
}

bool channel_hung_up(const struct channel *channel) {
    struct pollfd ended = {channel->socket, POLLRDHUP, 0};
    return poll(&ended, 1, 0) > 0;
}

static void release(uv_handle_t *poll) {
    struct channel *channel = poll->data;
    while (!TAILQ_EMPTY(&channel->queue))
        drop_first(channel);
    frame_reader_free(&channel->reader);
    close(channel->socket);
    free(channel);
}

void channel_shut(struct channel *channel) {
    channel->closed = true;
    fail_sending(channel, -EPIPE);
    uv_poll_stop(&channel->poll);
}

void channel_close(struct channel *channel) {
    channel->closed = true;
    uv_close((uv_handle_t *)&channel->poll, release);
}
