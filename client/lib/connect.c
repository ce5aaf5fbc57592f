/* dcp_connect() and dcp_disconnect(). */
#include <inttypes.h>
#include <stdio.h>
#include <sys/socket.h>

#include "client/lib/launcher.h"
#include "client/lib/receiver.h"
#include "client/lib/reconnect.h"
#include "client/lib/request.h"
#include "common/base/machine.h"
#include "common/copy/copier.h"

enum {
    TIMEOUT_MS = 600000
};

static int read_options(const struct dcp_options *given, struct dcp_options *options,
                        unsigned *copy_threads, struct error *err) {
    *options = dcp_default_options();
    if (given && given->size < sizeof *options)
        return error_set(err, -EINVAL, "start the options from dcp_default_options()");
    if (given)
        *options = *given;
    if (options->world_size > 1 && (!options->attempt || !*options->attempt))
        return error_set(err, -EINVAL,
                         "a job of several ranks needs an attempt: any text that is the same on "
                         "all of them and new for each launch");
    if (options->many_nodes && (options->rank != 0 || options->coordinator))
        return error_set(err, -EINVAL, "many_nodes is for rank 0, in the place of a coordinator");
    if (!options->job || !*options->job)
        options->job = getenv("DCPD_JOB");
    if (!options->job || !*options->job)
        options->job = *program_invocation_short_name ? program_invocation_short_name : "trainer";

    const char *text = getenv("DCPD_COPY_THREADS");
    if (text && *text) {
        char *end;
        unsigned long count = strtoul(text, &end, 10);
        if (end[strspn(end, " \t\r\n")] || count < 1 || count > COPIER_MAX_THREADS)
            return error_set(err, -EINVAL, "DCPD_COPY_THREADS is '%s', but must be 1 to %d", text,
                             COPIER_MAX_THREADS);
        *copy_threads = (unsigned)count;
    }
    return options->timeout_ms
               ? 0
               : setting_duration("DCPD_TIMEOUT", TIMEOUT_MS, &options->timeout_ms, err);
}

static int start_connection(dcp_client *client, const struct dcp_options *options,
                            struct error *err) {
    char nonce[32];
    snprintf(nonce, sizeof nonce, "%016" PRIx64, random_u64());
    Pb__Hello hello = PB__HELLO__INIT;
    hello.job = to_binary(span_of(options->job));
    hello.attempt = to_binary(span_of(options->attempt ? options->attempt : nonce));
    hello.attempt_repeats = options->attempt_repeats != 0;
    hello.rank = options->rank;
    hello.world_size = options->world_size;
    hello.timeout_ms = options->timeout_ms;
    hello.coordinator = to_binary(span_of(options->coordinator ? options->coordinator : ""));
    struct shown host = options->many_nodes ? launcher_own_host() : (struct shown){""};
    hello.ticket_host = to_binary(span_of(host.text));

    forks_block();
    int r = daemon_socket_open(&client->connection, options->address, true, &hello, err);
    if (r == 0)
        r = reconnect_prepare(client, &hello, err);
    if (r == 0)
        r = receiver_start(client, err);
    if (r == 0)
        forks_add(&client->fork_state, &client->connection);
    else
        daemon_socket_close(&client->connection);
    forks_allow();
    return r;
}

int dcp_connect(const struct dcp_options *given, dcp_client **out) {
    struct error *err = last_error();
    dcp_client *client = client_new();
    if (!client)
        return error_memory(err);

    struct dcp_options options;
    int r = read_options(given, &options, &client->copy_threads, err);
    client->rank = options.rank;
    client->world_size = options.world_size;
    if (r == 0 && !(client->pool = pool_new(COPIER_MAX_THREADS)))
        r = error_memory(err);
    if (r == 0)
        r = start_connection(client, &options, err);
    if (r < 0) {
        pool_free(client->pool);
        client_unref(client);
        return r;
    }
    *out = client;
    return 0;
}

int dcp_disconnect(dcp_client *client) {
    if (!client || client->fork_state.in_child)
        return 0;
    dcp_steps_end(client);
    dcp_request *closing = NULL;
    int closed = client->root.open ? dcp_root_close(client, 0, &closing) : 0;
    if (closing)
        closed = request_wait_and_free(closed, closing);
    requests_wait_for_all(client);
    pthread_mutex_lock(&client->mutex);
    open_root_clear(&client->root);
    client->closing = true;
    pthread_cond_broadcast(&client->changed);
    shutdown(client->connection.socket, SHUT_RDWR);
    pthread_mutex_unlock(&client->mutex);

    pthread_join(client->receiver, NULL);
    pool_free(client->pool);
    change_check_free(&client->change_check);
    forks_block();
    forks_remove(&client->fork_state);
    daemon_socket_close(&client->connection);
    forks_allow();

    int r = client->unreported_failure.code;
    if (r < 0)
        *last_error() = client->unreported_failure;
    client_unref(client);
    return r < 0 ? r : closed;
}
