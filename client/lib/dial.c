#include "client/lib/dial.h"

#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/lib/embedded.h"
#include "client/lib/library.h"
#include "client/lib/remote.h"
#include "common/net/address.h"

enum {
    SILENCE_MS = 30000,
    START_TRIES = 5,
};

void line_drop_descriptors(struct line *line) {
    close(line->socket);
    while (line->reader.descriptor_count)
        close(frame_take_descriptor(&line->reader));
    if (line->remote)
        remote_drop_descriptors(line->remote);
}

void line_hang_up(struct line *line) {
    if (line->socket >= 0)
        close(line->socket);
    if (line->remote)
        remote_close(line->remote);
    line->socket = -1;
    line->remote = NULL;
    frame_reader_free(&line->reader);
    line->reader = (struct frame_reader){0};
}

void line_close(struct line *line) {
    line_hang_up(line);
    buffer_free(&line->ticket);
}

int line_failure(const struct line *line, int code, struct error *err) {
    if (code == -ETIMEDOUT)
        return error_set(err, code,
                         "%s has been silent for %s; it may be stopped or overloaded "
                         "(DCPD_SILENCE sets this time)",
                         line->daemon.text, show_duration(line->silence_ms).text);
    if (code == -ECONNRESET || code == -EPIPE)
        return error_set(err, -ECONNRESET, "%s has exited or closed the connection; see its log",
                         line->daemon.text);
    return error_system(err, code, "talking to %s", line->daemon.text);
}

int line_receive(struct line *line, Pb__FromDaemon **message, struct error *err) {
    int r;
    while ((r = frame_next(&line->reader, &pb__from_daemon__descriptor, (void **)message)) == 0) {
        struct pollfd readable = {line->socket, POLLIN, 0};
        r = poll(&readable, 1, (int)MIN(line->silence_ms, INT32_MAX)) == 0
                ? -ETIMEDOUT
                : frame_receive(&line->reader, line->socket);
        if (r < 0 && r != -EAGAIN)
            break;
    }
    return r < 0 ? line_failure(line, r, err) : 0;
}

void line_name_node(struct line *line, const Pb__Welcome *welcome) {
    size_t used = strlen(line->daemon.text);
    snprintf(line->daemon.text + used, sizeof line->daemon.text - used, " on node %.100s",
             show_text(from_binary(welcome->node)).text);
}

static int take_welcome(struct line *line, const Pb__Welcome *welcome, struct error *err) {
    line_name_node(line, welcome);
    line->coordinates = welcome->coordinates;
    buffer_add(&line->ticket, welcome->ticket.data, welcome->ticket.len);
    return line->ticket.failed ? error_memory(err) : 0;
}

static int shake_hands(struct line *line, Pb__Hello *hello, struct error *err) {
    if (!hello)
        return 0;
    hello->silence_ms = line->silence_ms;
    hello->protocol = PROTOCOL;
    /* If this fails, the answer says why. */
    frame_send(line->socket, TO_DAEMON(0, HELLO, hello, hello), -1, err);
    Pb__FromDaemon *answer;
    int r = line_receive(line, &answer, err);
    if (r < 0)
        return r;
    if (answer->body_case == PB__FROM_DAEMON__BODY_OUTCOME)
        r = error_from_message(outcome_failure(answer->outcome), err);
    else if (answer->body_case != PB__FROM_DAEMON__BODY_WELCOME)
        r = line_failure(line, -EBADMSG, err);
    else
        r = take_welcome(line, answer->welcome, err);
    message_free(answer);
    return r;
}

static int limit_sends(const struct line *line) {
    struct timeval limit = {(time_t)divide_up(line->silence_ms, 1000), 0};
    return setsockopt(line->socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

static int connect_over_tcp(struct line *line, Pb__Hello *hello, struct error *err) {
    const char *address = line->tcp_address.text;
    snprintf(line->daemon.text, sizeof line->daemon.text, "dcpd at tcp:%.200s", address);
    int r = remote_open(address, line->silence_ms, &line->remote, &line->socket, err);
    if (r < 0)
        return r;
    limit_sends(line);
    if ((r = shake_hands(line, hello, err)) < 0)
        line_hang_up(line);
    return r;
}

static int connect_to(struct line *line, Pb__Hello *hello, struct error *err) {
    const struct sockaddr_un *address = &line->address;
    line->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int r = 0;
    if (line->socket < 0 || limit_sends(line) < 0 ||
        TEMP_FAILURE_RETRY(
            connect(line->socket, (const struct sockaddr *)address, sizeof *address)) < 0) {
        r = -errno;
        r = error_set(err, r,
                      "no dcpd answers at unix:%s (%s); start one there with `dcpd --listen`, or "
                      "unset DCPD_ADDRESS",
                      address->sun_path, strerror(-r));
    }
    pid_t pid = 0;
    if (r == 0)
        r = address_check_peer(line->socket, true, &pid, err);
    /* 0 is a process of another container, and 1 is systemd. */
    snprintf(line->daemon.text, sizeof line->daemon.text, pid > 1 ? "dcpd (pid %d)" : "dcpd", pid);
    if (r == 0)
        r = shake_hands(line, hello, err);
    if (r < 0)
        line_hang_up(line);
    return r;
}

/* An idle daemon may exit between taking a connection and answering it. */
static bool nobody_there(int code) {
    return code == -ENOENT || code == -ECONNREFUSED || code == -ECONNRESET;
}

static int start_and_connect(struct line *line, Pb__Hello *hello, struct error *err) {
    const struct sockaddr_un *address = &line->address;
    int lock = embedded_lock(address->sun_path, 2 * line->silence_ms, err);
    if (lock < 0)
        return lock;
    /* Another rank may have started one meanwhile. */
    int r = connect_to(line, hello, err);
    for (int tries = 0; nobody_there(r) && tries < START_TRIES; tries++) {
        if ((r = embedded_start(address->sun_path, line->silence_ms, err)) < 0)
            break;
        r = connect_to(line, hello, err);
    }
    embedded_unlock(lock);
    return r;
}

int line_redial(struct line *line, struct error *err) {
    if (line->over_tcp)
        return connect_over_tcp(line, NULL, err);
    return (line->embedded ? start_and_connect : connect_to)(line, NULL, err);
}

int dial(struct line *line, const char *given, bool may_start, Pb__Hello *hello,
         struct error *err) {
    *line = (struct line){.socket = -1};
    int r = setting_duration("DCPD_SILENCE", SILENCE_MS, &line->silence_ms, err);
    if (r < 0)
        return r;
    if (!given || !*given)
        given = getenv("DCPD_ADDRESS");
    if (given && strncmp(given, "tcp:", 4) == 0) {
        line->over_tcp = true;
        snprintf(line->tcp_address.text, sizeof line->tcp_address.text, "%s", given + 4);
        return connect_over_tcp(line, hello, err);
    }
    if (given && *given) {
        r = address_parse(given, &line->address, err);
        return r < 0 ? r : connect_to(line, hello, err);
    }
    if (address_of_unit(&line->address) && !nobody_there(r = connect_to(line, hello, err)))
        return r;
    static const enum daemon_kind kinds[] = {DAEMON_SERVICE, DAEMON_EMBEDDED};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        line->embedded = kinds[i] == DAEMON_EMBEDDED;
        if ((r = address_default(kinds[i], &line->address, err)) < 0)
            return r;
        if (!nobody_there(r = connect_to(line, hello, err)))
            return r;
    }
    if (may_start)
        return start_and_connect(line, hello, err);
    return error_set(err, -ENOENT,
                     "no dcpd is running for this user; a trainer starts one at its first save or "
                     "load, and DCPD_ADDRESS names one elsewhere");
}
