#include "client/lib/reconnect.h"

#include <unistd.h>

#include "client/lib/gpu/fd_channel.h"
#include "client/lib/request.h"
#include "common/base/machine.h"

enum {
    FIRST_PAUSE_MS = 20,
    LAST_PAUSE_MS = 500,
    /* Resends are limited, because the request itself may be what ends each connection. */
    MAX_RESENDS = 8,
};

int reconnect_prepare(dcp_client *client, const Pb__Hello *hello, struct error *err) {
    Pb__Hello again = *hello;
    again.ticket = to_binary(buffer_span(&client->connection.ticket));
    /* A ticket names one run of a daemon. A restarted coordinator that was given the ticket would
     * connect to itself. */
    if (client->connection.coordinates)
        again.coordinator.len = 0;
    client->hello = message_copy(&again);
    return client->hello ? 0 : error_memory(err);
}

/* A call is sent with its full layout, which the new daemon does not have yet. */
static void send_again(dcp_request *request) {
    struct resend *resend = &request->resend;
    resend->awaited = false;
    resend->attempts++;
    Pb__ToDaemon *kept = message_unpack(&pb__to_daemon__descriptor,
                                        span_from(buffer_span(&resend->frame), sizeof(uint32_t)));
    struct buffer frame = {0};
    struct error err;
    int r = kept ? 0 : error_memory(&err);
    if (r == 0 && kept->body_case == PB__TO_DAEMON__BODY_CALL && request->state) {
        Pb__Call call = *kept->call;
        call.layout = to_binary(buffer_span(&request->state->packed));
        r = frame_pack(TO_DAEMON(request->id, CALL, call, &call), &frame, &err);
    } else if (r == 0) {
        r = frame_pack(kept, &frame, &err);
    }
    if (r == 0 && gpu_shards_message(request->gpu)) {
        int *socket = &resend->descriptors[resend->count - 1];
        close(*socket);
        r = fd_channel_reopen(request->gpu, &err);
        *socket = fd_channel_take_worker_end(request->gpu);
    }
    if (r == 0)
        sender_send_frame(&request->client->sender, buffer_span(&frame), resend->descriptors,
                          resend->count);
    else
        request_finish(request, NULL, &err);
    buffer_free(&frame);
    message_free(kept);
}

static void fail_requests(dcp_client *client, bool all) {
    dcp_request *request, *next;
    TAILQ_FOREACH_SAFE(request, &client->requests, link, next) {
        if (!all && request->resend.frame.count && request->resend.attempts < MAX_RESENDS)
            continue;
        request->interrupted = !request->resend.frame.count;
        request_finish(request, NULL, &client->disconnect_cause);
    }
}

/* Sends Hello and everything that the new daemon must know. The ranks may have reached different
 * calls, so each says from which sequence it goes on. */
static void rejoin_job(dcp_client *client) {
    dcp_request *request, *next;
    Pb__Failure cause = error_to_message(&client->disconnect_cause);
    Pb__Hello hello = *client->hello;
    hello.rejoining = &cause;
    hello.first_sequence = client->next_sequence;
    TAILQ_FOREACH(request, &client->requests, link)
        if (request_is_call(request))
            hello.first_sequence = MIN(hello.first_sequence, request->sequence);
    client->disconnect_cause.code = 0;
    sender_send(&client->sender, TO_DAEMON(0, HELLO, hello, &hello), -1);
    step_state_announce(&client->steps, &client->sender);
    open_root_announce(&client->root, &client->sender);
    TAILQ_FOREACH_SAFE(request, &client->requests, link, next)
        send_again(request);
}

/* Returns whether it has connected. In either case it returns with the client's mutex held. */
static bool reopen_connection(dcp_client *client) {
    struct error ignored;
    forks_block();
    struct daemon_socket connection = client->connection;
    bool connected = daemon_socket_reopen(&connection, &ignored) == 0;
    pthread_mutex_lock(&client->mutex);
    if (connected) {
        client->connection.socket = connection.socket;
        client->connection.remote = connection.remote;
        client->connection.daemon = connection.daemon;
    }
    forks_allow();
    return connected;
}

bool reconnect(dcp_client *client, const struct error *cause) {
    pthread_mutex_lock(&client->mutex);
    client->disconnect_cause = *cause;
    if (!client->disconnected_ms)
        client->disconnected_ms = now_ms();
    /* After a timeout every request fails, since the daemon has had its time already. */
    fail_requests(client, cause->code == -ETIMEDOUT);
    memset(client->sent_layouts, 0, sizeof client->sent_layouts);
    pthread_mutex_unlock(&client->mutex);
    mappings_free(&client->mappings);

    forks_block();
    pthread_mutex_lock(&client->mutex);
    daemon_socket_disconnect(&client->connection);
    forks_allow();
    while (!client->closing) {
        uint64_t away_ms = now_ms() - client->disconnected_ms;
        fail_requests(client, away_ms >= rejoin_timeout_ms(client->connection.silence_ms));
        condition_wait_until(&client->changed, &client->mutex,
                             now_ms() + MIN(FIRST_PAUSE_MS + away_ms / 8, LAST_PAUSE_MS));
        if (client->closing)
            break;
        pthread_mutex_unlock(&client->mutex);
        if (reopen_connection(client) && !client->closing) {
            rejoin_job(client);
            break;
        }
    }
    bool connected = !client->closing;
    pthread_mutex_unlock(&client->mutex);
    return connected;
}
