#include "daemon/server/listener.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/runtime/acceptor.h"
#include "daemon/server/client.h"
#include "daemon/server/gateway.h"

struct listener {
    struct acceptor acceptor;
    struct listeners *listeners;
    int socket, lock;
    char *path; /* absolute, once the socket is there */
    bool is_tcp;
    TAILQ_ENTRY(listener) link;
};

static void on_connection(struct acceptor *acceptor, int socket) {
    struct listener *listener = CONTAINER_OF(acceptor, struct listener, acceptor);
    if (listener->is_tcp)
        gateway_accept(listener->listeners->gateway, socket);
    else
        client_open(listener->listeners->clients, socket);
}

void listeners_tick(struct listeners *listeners) {
    struct listener *listener;
    TAILQ_FOREACH(listener, &listeners->all, link)
        acceptor_tick(&listener->acceptor);
}

bool listeners_paused(const struct listeners *listeners) {
    const struct listener *listener;
    TAILQ_FOREACH(listener, &listeners->all, link)
        if (listener->acceptor.paused)
            return true;
    return false;
}

/* A daemon holds the lock for as long as it runs. Once the lock is taken, a socket at the path is
 * therefore stale. */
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
    struct listener *listener = CONTAINER_OF(poll, struct listener, acceptor.poll);
    close_socket(listener);
    free(listener);
}

/* Takes over the descriptors and the path of `opened`. With a negative `result`, it only releases
 * them. */
static int start(const struct listener *opened, int result, struct error *err) {
    struct listener *listener = result < 0 ? NULL : malloc(sizeof *listener);
    if (listener) {
        *listener = *opened;
        if (acceptor_start(&listener->acceptor, &listener->listeners->node->loop, listener->socket,
                           on_connection) == 0) {
            TAILQ_INSERT_TAIL(&listener->listeners->all, listener, link);
            return 0;
        }
    }
    free(listener);
    give_up_path(opened);
    close_socket(opened);
    return result < 0 ? result : error_memory(err);
}

static int open_unix(struct listeners *listeners, const struct sockaddr_un *address,
                     struct error *err) {
    struct listener opened = {.listeners = listeners, .socket = -1, .lock = -1};
    int r = take_path(&opened, address->sun_path, err);
    return start(&opened, r < 0 ? r : bind_socket(&opened, address, err), err);
}

static int open_tcp(struct listeners *listeners, const char *address, struct error *err) {
    struct listener opened = {.listeners = listeners, .lock = -1, .is_tcp = true};
    opened.socket = gateway_listen(listeners->gateway, address, err);
    return start(&opened, opened.socket, err);
}

/* The path stays systemd's, so callers queue there while the daemon is restarted. */
static int adopt(struct listeners *listeners, struct passed *passed, struct error *err) {
    struct listener opened = {.listeners = listeners, .socket = passed->descriptor, .lock = -1};
    struct sockaddr_un address = {0};
    socklen_t size = sizeof address - 1;
    passed->descriptor = -1;
    /* Listening again makes this process, and not systemd, the peer that callers see. */
    int r = getsockname(opened.socket, (struct sockaddr *)&address, &size) == 0 &&
                    address.sun_family == AF_UNIX && listen(opened.socket, SOMAXCONN) == 0
                ? 0
                : error_set(err, -EINVAL,
                            "%s must be a Unix stream socket with Accept=no; for TCP, set `listen` "
                            "in the configuration file",
                            passed->name);
    listeners->address = address;
    return start(&opened, r, err);
}

static bool is_socket(int descriptor) {
    struct stat status;
    return descriptor >= 0 && fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode);
}

static int open_named(struct listeners *listeners, const char *text, struct error *err) {
    if (strncmp(text, "tcp:", 4) == 0)
        return open_tcp(listeners, text + 4, err);
    struct sockaddr_un address;
    int r = address_parse(text, &address, err);
    if (r < 0 || strcmp(address.sun_path, listeners->address.sun_path) == 0)
        return r;
    if (!*listeners->address.sun_path)
        listeners->address = address;
    return open_unix(listeners, &address, err);
}

int listeners_open(struct listeners *listeners, vec_passed *passed, struct error *err) {
    const struct options *options = &listeners->node->options;
    int r = 0;
    for (size_t i = 0; r == 0 && i < passed->count; i++)
        if (is_socket(passed->at[i].descriptor))
            r = adopt(listeners, &passed->at[i], err);
    for (size_t i = 0; r == 0 && i < options->listen.count; i++)
        r = open_named(listeners, options->listen.at[i], err);
    if (r < 0 || listeners->address.sun_family)
        return r;
    r = address_default(options->embedded ? DAEMON_EMBEDDED : DAEMON_SERVICE, &listeners->address,
                        err);
    return r < 0 ? r : open_unix(listeners, &listeners->address, err);
}

void listeners_close(struct listeners *listeners) {
    for (struct listener *listener; (listener = TAILQ_FIRST(&listeners->all));) {
        TAILQ_REMOVE(&listeners->all, listener, link);
        give_up_path(listener);
        uv_close((uv_handle_t *)&listener->acceptor.poll, release);
    }
}
