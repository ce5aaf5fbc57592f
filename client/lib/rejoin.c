#include "client/lib/rejoin.h"

#include <fcntl.h>
#include <unistd.h>

#include "client/lib/forks.h"
#include "common/base/machine.h"

enum {
    FIRST_PAUSE_MS = 20,
    LAST_PAUSE_MS = 500,
    /* The request may be what makes each connection end. */
    MAX_REPEATS = 8,
};

int rejoin_prepare(dcp_client *client, const Pb__Hello *hello, struct error *err) {
    Pb__Hello again = *hello;
    again.ticket = to_binary(buffer_span(&client->line.ticket));
    /* A ticket names one run of a daemon, and would have its next dial itself. */
    if (client->line.coordinates)
        again.coordinator.len = 0;
    client->hello = message_copy(&again);
    return client->hello ? 0 : error_memory(err);
}

void repeat_keep(struct repeat *repeat, struct buffer *frame, const int *descriptors,
                 size_t count) {
    repeat->frame = *frame;
    *frame = (struct buffer){0};
    while (repeat->count < count) {
        int own = descriptors[repeat->count];
        int copy = repeat->descriptors[repeat->count++] =
            own < 0 ? -1 : fcntl(own, F_DUPFD_CLOEXEC, 0);
        if (own >= 0 && copy < 0) {
            repeat_drop(repeat);
            return;
        }
    }
}

void repeat_drop(struct repeat *repeat) {
    buffer_free(&repeat->frame);
    while (repeat->count)
        if (repeat->descriptors[--repeat->count] >= 0)
            close(repeat->descriptors[repeat->count]);
}

/* The new daemon has no layout yet. */
static void send_again(dcp_request *request) {
    struct repeat *repeat = &request->repeat;
    repeat->awaited = false;
    repeat->times++;
    Pb__ToDaemon *kept = message_unpack(&pb__to_daemon__descriptor,
                                        span_from(buffer_span(&repeat->frame), sizeof(uint32_t)));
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
        int *socket = &repeat->descriptors[repeat->count - 1];
        close(*socket);
        r = gpu_shards_offer_again(request->gpu, &err);
        *socket = gpu_shards_take_socket(request->gpu);
    }
    if (r == 0)
        client_send(request->client, buffer_span(&frame), repeat->descriptors, repeat->count);
    else
        request_finish(request, NULL, &err);
    buffer_free(&frame);
    message_free(kept);
}

static void fail_requests(dcp_client *client, bool all) {
    dcp_request *request, *next;
    TAILQ_FOREACH_SAFE(request, &client->requests, link, next) {
        if (!all && request->repeat.frame.count && request->repeat.times < MAX_REPEATS)
            continue;
        request->interrupted = !request->repeat.frame.count;
        request_finish(request, NULL, &client->broken);
    }
}

/* The ranks of a job may have got to different calls, so each says from which one it goes on. */
static void greet(dcp_client *client) {
    dcp_request *request, *next;
    Pb__Failure cause = error_to_message(&client->broken);
    Pb__Hello hello = *client->hello;
    hello.rejoining = &cause;
    hello.first_sequence = client->next_sequence;
    TAILQ_FOREACH(request, &client->requests, link)
        if (request_is_call(request))
            hello.first_sequence = MIN(hello.first_sequence, request->sequence);
    client->broken.code = 0;
    client_tell(client, TO_DAEMON(0, HELLO, hello, &hello), -1);
    steps_announce(client);
    root_announce(client);
    TAILQ_FOREACH_SAFE(request, &client->requests, link, next)
        send_again(request);
}

/* Returns with the client's mutex held. */
static bool redial(dcp_client *client) {
    struct error ignored;
    forks_hold();
    struct line line = client->line;
    bool connected = line_redial(&line, &ignored) == 0;
    pthread_mutex_lock(&client->mutex);
    if (connected) {
        client->line.socket = line.socket;
        client->line.remote = line.remote;
        client->line.daemon = line.daemon;
    }
    forks_allow();
    return connected;
}

bool rejoin(dcp_client *client, const struct error *cause) {
    pthread_mutex_lock(&client->mutex);
    client->broken = *cause;
    if (!client->lost_ms)
        client->lost_ms = now_ms();
    /* A daemon that is silent has had its time. */
    fail_requests(client, cause->code == -ETIMEDOUT);
    memset(client->sent_layouts, 0, sizeof client->sent_layouts);
    pthread_mutex_unlock(&client->mutex);
    mappings_free(&client->mappings);

    forks_hold();
    pthread_mutex_lock(&client->mutex);
    line_hang_up(&client->line);
    forks_allow();
    while (!client->closing) {
        uint64_t away_ms = now_ms() - client->lost_ms;
        fail_requests(client, away_ms >= rejoin_timeout_ms(client->line.silence_ms));
        condition_wait_until(&client->changed, &client->mutex,
                             now_ms() + MIN(FIRST_PAUSE_MS + away_ms / 8, LAST_PAUSE_MS));
        if (client->closing)
            break;
        pthread_mutex_unlock(&client->mutex);
        if (redial(client) && !client->closing) {
            greet(client);
            break;
        }
    }
    bool connected = !client->closing;
    pthread_mutex_unlock(&client->mutex);
    return connected;
}
