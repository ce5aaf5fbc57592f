#include "client/dcpctl/daemons.h"

#include <glob.h>
#include <stdio.h>

#include "common/net/address.h"

static int add_daemon(vec_daemons *daemons, const char *address, struct error *err) {
    Dcpd__StatusRequest request = DCPD__STATUS_REQUEST__INIT;
    struct found_daemon found = {0};
    int r = daemon_socket_open(&found.connection, address, false, &(Pb__Hello)PB__HELLO__INIT, err);
    if (r < 0)
        return r;
    r = daemon_request(&found.connection, TO_DAEMON(1, STATUS, status, &request), &found.answer,
                       err);
    if (r == 0 && !vec_push(daemons, found)) {
        message_free(found.answer);
        r = error_memory(err);
    }
    if (r < 0)
        daemon_socket_close(&found.connection);
    return r;
}

/* A killed daemon leaves its socket behind, so sockets that do not answer are skipped. */
static void add_other_daemons(vec_daemons *daemons) {
    struct sockaddr_un usual;
    struct error ignored;
    char pattern[sizeof usual.sun_path + 8];
    glob_t found;
    if (address_default(DAEMON_SERVICE, &usual, &ignored) < 0)
        return;
    const char *path = usual.sun_path;
    snprintf(pattern, sizeof pattern, "%.*s/*.sock", (int)(strrchr(path, '/') - path), path);
    if (glob(pattern, 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc; i++)
        if (!daemons->at ||
            strcmp(found.gl_pathv[i], daemons->at->connection.address.sun_path) != 0)
            add_daemon(daemons, found.gl_pathv[i], &ignored);
    globfree(&found);
}

int daemons_find(const char *address, vec_daemons *daemons, struct error *err) {
    const char *named = address && *address ? address : getenv("DCPD_ADDRESS");
    int r = add_daemon(daemons, address, err);
    if ((named && *named) || (r < 0 && r != -ENOENT))
        return r;
    add_other_daemons(daemons);
    return daemons->count ? 0 : r;
}

void daemons_free(vec_daemons *daemons) {
    for (size_t i = 0; i < daemons->count; i++) {
        daemon_socket_close(&daemons->at[i].connection);
        message_free(daemons->at[i].answer);
    }
    vec_free(daemons);
}

/* Roots count too, since a job that has ended may have left a snapshot to flush. */
static bool has_job(const Pb__Status *status, const char *name) {
    bool found = false;
    for (size_t i = 0; i < status->n_jobs; i++)
        found |= !name || span_equal(from_binary(status->jobs[i]->name), span_of(name));
    for (size_t i = 0; i < status->n_roots; i++)
        found |= !name || span_equal(from_binary(status->roots[i]->job), span_of(name));
    return found;
}

static bool has_ranks(const Pb__Status *status) {
    bool found = false;
    for (size_t i = 0; i < status->n_jobs; i++)
        found |= status->jobs[i]->connected > 0;
    return found;
}

/* A running job has priority over one that has ended. */
static int priority_of(const struct found_daemon *daemon, const char *job) {
    return has_job(daemon->answer->status, job) ? 1 + has_ranks(daemon->answer->status) : 0;
}

int daemons_choose(const vec_daemons *daemons, const char *job, struct daemon_socket **out,
                   struct error *err) {
    struct found_daemon *best = daemons->at, *equal = NULL;
    for (size_t i = 1; i < daemons->count; i++) {
        int priority = priority_of(&daemons->at[i], job);
        if (priority > priority_of(best, job)) {
            best = &daemons->at[i];
            equal = NULL;
        } else if (priority && priority == priority_of(best, job)) {
            equal = &daemons->at[i];
        }
    }
    *out = &best->connection;
    if (!equal)
        return 0;
    return error_set(err, -EINVAL,
                     "several daemons have such a job; choose one with --job, or as with --address "
                     "unix:%s or unix:%s",
                     best->connection.address.sun_path, equal->connection.address.sun_path);
}

int daemon_request(struct daemon_socket *connection, const Pb__ToDaemon *message,
                   Pb__FromDaemon **answer, struct error *err) {
    bool for_status = message->body_case == PB__TO_DAEMON__BODY_STATUS ||
                      message->body_case == PB__TO_DAEMON__BODY_PROBE;
    int r = frame_send(connection->socket, message, -1, err);
    while (r == 0 && (r = daemon_socket_receive(connection, answer, err)) == 0) {
        Pb__FromDaemon__BodyCase body = (*answer)->body_case;
        bool is_outcome = body == PB__FROM_DAEMON__BODY_OUTCOME;
        if (is_outcome && outcome_failure((*answer)->outcome))
            r = error_from_message(outcome_failure((*answer)->outcome), err);
        else if (for_status
                     ? body == PB__FROM_DAEMON__BODY_STATUS
                     : is_outcome && (*answer)->outcome->result_case == PB__OUTCOME__RESULT_DURABLE)
            break;
        message_free(*answer);
    }
    return r;
}
