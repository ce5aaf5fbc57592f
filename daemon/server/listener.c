#include "daemon/server/listener.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/log.h"
#include "daemon/server/gateway.h"
#include "daemon/server/session.h"

struct listener {
    uv_poll_t poll;
    struct daemon *daemon;
    int socket, lock;
    char *path; /* absolute, once the socket is there */
    void (*accepted)(struct daemon *daemon, int socket);
    bool paused;
    TAILQ_ENTRY(listener) link;
};

static void on_connection(uv_poll_t *poll, int status, int events) {
    (void)status;
    (void)events;
    struct listener *listener = poll->data;
    int socket;
    while ((socket = accept4(listener->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0)
        listener->accepted(listener->daemon, socket);
    /* Out of descriptors, the socket stays readable, and polling it would spin. */
    if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
        log_line("cannot accept a connection: %s", strerror(errno));
        uv_poll_stop(poll);
        listener->paused = true;
    }
}

void listeners_tick(struct daemon *daemon) {
    struct listener *listener;
    TAILQ_FOREACH(listener, &daemon->listeners, link) {
        if (listener->paused)
            uv_poll_start(&listener->poll, UV_READABLE, on_connection);
        listener->paused = false;
    }
}

/* The lock, held for the daemon's life, is what makes a socket that is found here a stale one. */
static int take_path(struct listener *listener, const char *path, struct error *err) {
    char lock_path[sizeof(struct sockaddr_un) + 8];
    snprintf(lock_path, sizeof lock_path, "%s.lock", path);
    listener->lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (listener->lock < 0)
        return error_system(err, -errno, "creating %s", lock_path);
    /* A daemon that was just killed may take a moment to let go. */
    for (int tries = 0; flock(listener->lock, LOCK_EX | LOCK_NB) < 0; tries++) {
        if (errno != EWOULDBLOCK)
            return error_system(err, -errno, "locking %s", lock_path);
        if (tries == 100)
            return error_set(err, -EADDRINUSE,
                             "another dcpd is using %s; stop it, or choose another --listen", path);
        usleep(10000);
    }
    struct stat status;
    if (lstat(path, &status) < 0)
        return 0;
    if (!S_ISSOCK(status.st_mode))
        return error_set(err, -EEXIST, "%s exists and is no socket; choose another --listen", path);
    unlink(path);
    return 0;
}

static int bind_socket(struct listener *listener, const struct sockaddr_un *address,
                       struct error *err) {
    listener->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    /* Linux gives the socket's file the mode of the socket. */
    if (listener->socket < 0 || fchmod(listener->socket, 0600) < 0 ||
        bind(listener->socket, (const struct sockaddr *)address, sizeof *address) < 0 ||
        !(listener->path = realpath(address->sun_path, NULL)) ||
        listen(listener->socket, SOMAXCONN) < 0)
        return error_system(err, -errno, "listening on %s", address->sun_path);
    return 0;
}

static void give_up_path(const struct listener *listener) {
    if (listener->path)
        unlink(listener->path);
    if (listener->lock >= 0)
        close(listener->lock);
}

static void close_socket(const struct listener *listener) {
    if (listener->socket >= 0)
        close(listener->socket);
    free(listener->path);
}

static void release(uv_handle_t *poll) {
    struct listener *listener = CONTAINER_OF(poll, struct listener, poll);
    close_socket(listener);
    free(listener);
}

/* Takes over what `opened` has, and with a negative `result` only releases that. */
static int start(const struct listener *opened, int result, struct error *err) {
    struct listener *listener = result < 0 ? NULL : malloc(sizeof *listener);
    if (listener) {
        *listener = *opened;
        if (uv_poll_init(&listener->daemon->loop, &listener->poll, listener->socket) == 0) {
            listener->poll.data = listener;
            uv_poll_start(&listener->poll, UV_READABLE, on_connection);
            TAILQ_INSERT_TAIL(&listener->daemon->listeners, listener, link);
            return 0;
        }
    }
    free(listener);
    give_up_path(opened);
    close_socket(opened);
    return result < 0 ? result : error_memory(err);
}

int listener_open(struct daemon *daemon, const struct sockaddr_un *address, struct error *err) {
    struct listener opened = {.daemon = daemon, .socket = -1, .lock = -1, .accepted = session_open};
    int r = take_path(&opened, address->sun_path, err);
    return start(&opened, r < 0 ? r : bind_socket(&opened, address, err), err);
}

int listener_open_tcp(struct daemon *daemon, const char *address, struct error *err) {
    struct listener opened = {.daemon = daemon, .lock = -1, .accepted = gateway_accept};
    opened.socket = gateway_listen(daemon, address, err);
    return start(&opened, opened.socket, err);
}

void listeners_close(struct daemon *daemon) {
    for (struct listener *listener; (listener = TAILQ_FIRST(&daemon->listeners));) {
        TAILQ_REMOVE(&daemon->listeners, listener, link);
        give_up_path(listener);
        uv_close((uv_handle_t *)&listener->poll, release);
    }
}
