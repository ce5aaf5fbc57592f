#include "client/dcpctl/ask.h"

#include <glob.h>
#include <stdio.h>

#include "proto/address.h"

static int dial_any(struct line *line, const struct sockaddr_un *usual, struct error *err) {
    char pattern[sizeof usual->sun_path + 8];
    const char *path = usual->sun_path;
    snprintf(pattern, sizeof pattern, "%.*s/*.sock", (int)(strrchr(path, '/') - path), path);
    glob_t found;
    if (glob(pattern, 0, NULL, &found) != 0)
        return error_code(err);
    const char *first = NULL;
    int r = error_code(err);
    for (size_t i = 0; r != -EINVAL && i < found.gl_pathc; i++) {
        struct line other;
        struct error ignored;
        if (dial(&other, found.gl_pathv[i], false, &(Pb__Hello)PB__HELLO__INIT, &ignored) < 0)
            continue;
        if (!first) {
            first = found.gl_pathv[i];
            *line = other;
            r = 0;
            continue;
        }
        line_close(&other);
        line_close(line);
        r = error_set(err, -EINVAL,
                      "several daemons are running; choose one, as with --address unix:%s or "
                      "unix:%s",
                      first, found.gl_pathv[i]);
    }
    globfree(&found);
    return r;
}

int ask_dial(struct line *line, const char *address, struct error *err) {
    int r = dial(line, address, false, &(Pb__Hello)PB__HELLO__INIT, err);
    struct sockaddr_un usual = line->address;
    return r == -ENOENT && line->embedded ? dial_any(line, &usual, err) : r;
}

int ask_on(struct line *line, const Pb__ToDaemon *message, Pb__FromDaemon **answer,
           struct error *err) {
    bool for_status = message->body_case == PB__TO_DAEMON__BODY_STATUS ||
                      message->body_case == PB__TO_DAEMON__BODY_PROBE;
    int r = frame_send(line->socket, message, -1, err);
    while (r == 0 && (r = line_receive(line, answer, err)) == 0) {
        Pb__FromDaemon__BodyCase body = (*answer)->body_case;
        bool is_outcome = body == PB__FROM_DAEMON__BODY_OUTCOME;
        if (is_outcome && (*answer)->outcome->failure)
            r = error_from_message((*answer)->outcome->failure, err);
        else if (for_status ? body == PB__FROM_DAEMON__BODY_STATUS
                            : is_outcome && (*answer)->outcome->saved)
            break;
        message_free(*answer);
    }
    return r;
}

int ask_daemon(const char *address, const Pb__ToDaemon *message, Pb__FromDaemon **answer,
               struct error *err) {
    struct line line;
    int r = ask_dial(&line, address, err);
    if (r < 0)
        return r;
    r = ask_on(&line, message, answer, err);
    line_close(&line);
    return r;
}
