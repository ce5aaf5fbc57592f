#include "client/lib/daemon_socket.h"

#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/lib/base/library.h"
#include "client/lib/embedded.h"
#include "client/lib/remote.h"
#include "common/net/address.h"

enum {
    SILENCE_MS = 30000,
    START_TRIES = 5,
};

void daemon_socket_drop_descriptors(struct daemon_socket *connection) {
    close(connection->socket);
    while (connection->reader.descriptor_count)
        close(frame_take_descriptor(&connection->reader));
    if (connection->remote)
        remote_drop_descriptors(connection->remote);
}

void daemon_socket_disconnect(struct daemon_socket *connection) {
    if (connection->socket >= 0)
        close(connection->socket);
    if (connection->remote)
        remote_close(connection->remote);
    connection->socket = -1;
    connection->remote = NULL;
    frame_reader_free(&connection->reader);
    connection->reader = (struct frame_reader){0};
}

void daemon_socket_close(struct daemon_socket *connection) {
    daemon_socket_disconnect(connection);
    buffer_free(&connection->ticket);
}

int daemon_socket_explain_error(const struct daemon_socket *connection, int code,
                                struct error *err) {
    if (code == -ETIMEDOUT)
        return error_set(err, code,
                         "%s has been silent for %s; it may be stopped or overloaded "
                         "(DCPD_SILENCE sets this time)",
                         connection->daemon.text, show_duration(connection->silence_ms).text);
    if (code == -ECONNRESET || code == -EPIPE)
        return error_set(err, -ECONNRESET, "%s has exited or closed the connection; see its log",
                         connection->daemon.text);
    return error_system(err, code, "talking to %s", connection->daemon.text);
}

int daemon_socket_receive(struct daemon_socket *connection, Pb__FromDaemon **message,
                          struct error *err) {
    int r;
    while ((r = frame_next(&connection->reader, &pb__from_daemon__descriptor, (void **)message)) ==
           0) {
        struct pollfd readable = {connection->socket, POLLIN, 0};
        r = poll(&readable, 1, (int)MIN(connection->silence_ms, INT32_MAX)) == 0
                ? -ETIMEDOUT
                : frame_receive(&connection->reader, connection->socket);
        if (r < 0 && r != -EAGAIN)
            break;
    }
    return r < 0 ? daemon_socket_explain_error(connection, r, err) : 0;
}

void daemon_socket_name_node(struct daemon_socket *connection, const Pb__Welcome *welcome) {
    size_t used = strlen(connection->daemon.text);
    snprintf(connection->daemon.text + used, sizeof connection->daemon.text - used,
             " on node %.100s", show_text(from_binary(welcome->node)).text);
}

static int take_welcome(struct daemon_socket *connection, const Pb__Welcome *welcome,
                        struct error *err) {
    daemon_socket_name_node(connection, welcome);
    connection->coordinates = welcome->coordinates;
    buffer_add(&connection->ticket, welcome->ticket.data, welcome->ticket.len);
    return connection->ticket.failed ? error_memory(err) : 0;
}

static int handshake(struct daemon_socket *connection, Pb__Hello *hello, struct error *err) {
    if (!hello)
        return 0;
    hello->silence_ms = connection->silence_ms;
    hello->protocol = PROTOCOL;
    /* A failed send is ignored, because the daemon may have sent its reason before it closed the
     * socket. */
    frame_send(connection->socket, TO_DAEMON(0, HELLO, hello, hello), -1, err);
    Pb__FromDaemon *answer;
    int r = daemon_socket_receive(connection, &answer, err);
    if (r < 0)
        return r;
    if (answer->body_case == PB__FROM_DAEMON__BODY_OUTCOME)
        r = error_from_message(outcome_failure(answer->outcome), err);
    else if (answer->body_case != PB__FROM_DAEMON__BODY_WELCOME)
        r = daemon_socket_explain_error(connection, -EBADMSG, err);
    else
        r = take_welcome(connection, answer->welcome, err);
    message_free(answer);
    return r;
}

static int limit_sends(const struct daemon_socket *connection) {
    struct timeval limit = {(time_t)divide_up(connection->silence_ms, 1000), 0};
    return setsockopt(connection->socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

static int connect_over_tcp(struct daemon_socket *connection, Pb__Hello *hello, struct error *err) {
    const char *address = connection->tcp_address.text;
    snprintf(connection->daemon.text, sizeof connection->daemon.text, "dcpd at tcp:%.200s",
             address);
    int r =
        remote_open(address, connection->silence_ms, &connection->remote, &connection->socket, err);
    if (r < 0)
        return r;
    limit_sends(connection);
    if ((r = handshake(connection, hello, err)) < 0)
        daemon_socket_disconnect(connection);
    return r;
}

static int connect_to(struct daemon_socket *connection, Pb__Hello *hello, struct error *err) {
    const struct sockaddr_un *address = &connection->address;
    connection->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int r = 0;
    if (connection->socket < 0 || limit_sends(connection) < 0 ||
        TEMP_FAILURE_RETRY(
            connect(connection->socket, (const struct sockaddr *)address, sizeof *address)) < 0) {
        r = -errno;
        r = error_set(err, r,
                      "no dcpd answers at unix:%s (%s); start one there with `dcpd --listen`, or "
                      "unset DCPD_ADDRESS",
                      address->sun_path, strerror(-r));
    }
    pid_t pid = 0;
    if (r == 0)
        r = address_check_peer(connection->socket, true, &pid, err);
    /* A pid of 0 is a process in another container, and 1 is systemd. Neither helps the user. */
    snprintf(connection->daemon.text, sizeof connection->daemon.text,
             pid > 1 ? "dcpd (pid %d)" : "dcpd", pid);
    if (r == 0)
        r = handshake(connection, hello, err);
    if (r < 0)
        daemon_socket_disconnect(connection);
    return r;
}

/* -ECONNRESET counts, because an idle daemon may exit between accepting a connection and answering
 * it. */
static bool no_daemon_listens(int code) {
    return code == -ENOENT || code == -ECONNREFUSED || code == -ECONNRESET;
}

static int start_and_connect(struct daemon_socket *connection, Pb__Hello *hello,
                             struct error *err) {
    const struct sockaddr_un *address = &connection->address;
    int lock = embedded_lock(address->sun_path, 2 * connection->silence_ms, err);
    if (lock < 0)
        return lock;
    /* Another rank may have started a daemon while this one waited for the lock. */
    int r = connect_to(connection, hello, err);
    for (int tries = 0; no_daemon_listens(r) && tries < START_TRIES; tries++) {
        if ((r = embedded_start(address->sun_path, connection->silence_ms, err)) < 0)
            break;
        r = connect_to(connection, hello, err);
    }
    embedded_unlock(lock);
    return r;
}

int daemon_socket_reopen(struct daemon_socket *connection, struct error *err) {
    if (connection->over_tcp)
        return connect_over_tcp(connection, NULL, err);
    return (connection->embedded ? start_and_connect : connect_to)(connection, NULL, err);
}

int daemon_socket_open(struct daemon_socket *connection, const char *given, bool may_start,
                       Pb__Hello *hello, struct error *err) {
    *connection = (struct daemon_socket){.socket = -1};
    int r = setting_duration("DCPD_SILENCE", SILENCE_MS, &connection->silence_ms, err);
    if (r < 0)
        return r;
    if (!given || !*given)
        given = getenv("DCPD_ADDRESS");
    if (given && strncmp(given, "tcp:", 4) == 0) {
        connection->over_tcp = true;
        snprintf(connection->tcp_address.text, sizeof connection->tcp_address.text, "%s",
                 given + 4);
        return connect_over_tcp(connection, hello, err);
    }
    if (given && *given) {
        r = address_parse(given, &connection->address, err);
        return r < 0 ? r : connect_to(connection, hello, err);
    }
    if (address_of_unit(&connection->address) &&
        !no_daemon_listens(r = connect_to(connection, hello, err)))
        return r;
    static const enum daemon_kind kinds[] = {DAEMON_SERVICE, DAEMON_EMBEDDED};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        connection->embedded = kinds[i] == DAEMON_EMBEDDED;
        if ((r = address_default(kinds[i], &connection->address, err)) < 0)
            return r;
        if (!no_daemon_listens(r = connect_to(connection, hello, err)))
            return r;
    }
    if (may_start)
        return start_and_connect(connection, hello, err);
    return error_set(err, -ENOENT,
                     "no dcpd is running for this user; a trainer starts one at its first save or "
                     "load, and DCPD_ADDRESS names one elsewhere");
}
