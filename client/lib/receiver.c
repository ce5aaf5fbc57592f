#include "client/lib/receiver.h"

#include <poll.h>
#include <sys/socket.h>

#include "client/lib/reconnect.h"
#include "client/lib/request.h"
#include "common/base/machine.h"
#include "common/cuda/pins.h"

/* `mapping` is NULL, and `err` says why, if the staging buffer could not be mapped. */
static void start_transfer(dcp_request *request, const Pb__Transfer *message,
                           struct mapping *mapping, struct error *err) {
    /* A load may have several transfers. The next one comes only when the last one is done. */
    if (request->kind == REQUEST_LOAD)
        transfer_stop(&request->transfer);
    if (!request->state || request->cancelled || request->transfer)
        return;
    dcp_client *client = request->client;
    struct transfer_context context = {
        .sender = &client->sender,
        .pool = client->pool,
        .copy_threads = client->copy_threads,
        .request_id = request->id,
        .is_save = request->kind == REQUEST_SAVE,
        .state = request->state,
        .gpu = request->gpu,
        .change_check = request->lazy ? &client->change_check : NULL,
    };
    if (!mapping || transfer_start(&context, message, mapping, &request->transfer, err) < 0)
        sender_fail_request(&client->sender, request->id, err);
}

/* Applies the CUDA worker's decision about the request's GPU shards. If that fails, the request is
 * cancelled, because a later transfer would leave those shards out. */
static void take_gpu_decision(dcp_request *request, const Pb__Failure *refusal) {
    struct gpu_choice *choice = &request->client->gpu_choice;
    struct error err;
    if (gpu_shards_apply_decision(request->gpu, refusal, &err) < 0) {
        request->cancelled = true;
        sender_fail_request(&request->client->sender, request->id, &err);
    } else if (refusal && !transport_was_declined(refusal->code) && !choice->warned) {
        choice->warned = true;
        error_format(
            &err, 0, 0,
            "this process copies its GPU shards itself, since the daemon cannot reach them: "
            "%s. DCPD_GPU_TRANSPORT=copy says so from the start.",
            choice->fault.message);
        request_warn(request, err.message);
    }
}

static void prepare_staging(dcp_client *client, const Pb__StagingBuffer *staging,
                            struct mapping *mapping) {
    const struct gpu_choice *choice = &client->gpu_choice;
    if (staging->preparation == PB__STAGING_BUFFER__PREPARATION__PIN && choice->context)
        pin_in_background(mapping, mapping->size, choice->context, choice->device, client->pool);
    else
        mapping_populate_in_background(mapping, client->pool);
}

static struct mapping *map_staging(dcp_client *client, uint64_t staging_id, uint64_t size,
                                   bool has_descriptor, struct error *err) {
    struct mapping *mapping = NULL;
    forks_block();
    int descriptor = has_descriptor ? frame_take_descriptor(&client->connection.reader) : -1;
    mappings_get(&client->mappings, staging_id, size, descriptor, &mapping, err);
    forks_allow();
    return mapping;
}

/* After a failure, the daemon may drop a staging buffer before it has answered the request. */
static void drop_staging(dcp_client *client, uint64_t staging_id) {
    pthread_mutex_lock(&client->mutex);
    dcp_request *request;
    TAILQ_FOREACH(request, &client->requests, link)
        if (transfer_uses(request->transfer, staging_id))
            transfer_stop(&request->transfer);
    pthread_mutex_unlock(&client->mutex);
    mappings_drop(&client->mappings, staging_id);
}

static void take_copied(dcp_request *request) {
    if (request->cancelled)
        return;
    request_release(request);
    request->copied = true;
    if (!request->caller_confirms)
        request_confirm(request, NULL);
    pthread_cond_broadcast(&request->client->changed);
}

static void take_staged(dcp_request *request, uint64_t sequence) {
    dcp_client *client = request->client;
    request_release(request);
    request->staged = true;
    client->next_sequence = MAX(client->next_sequence, sequence + 1);
    pthread_cond_broadcast(&client->changed);
}

/* The client's mutex is held. `mapping` and `err` are as for start_transfer(). */
static void update_request(dcp_request *request, const Pb__FromDaemon *message,
                           struct mapping *mapping, struct error *err) {
    if (message->body_case == PB__FROM_DAEMON__BODY_OUTCOME && message->outcome->again &&
        request->resend.frame.count) {
        request->resend.awaited = true;
        return;
    }
    /* Any other answer shows that the daemon has begun the request. */
    resend_drop(&request->resend);
    switch (message->body_case) {
    case PB__FROM_DAEMON__BODY_GPU_DECISION:
        take_gpu_decision(request, message->gpu_decision->refusal);
        break;
    case PB__FROM_DAEMON__BODY_TRANSFER:
        start_transfer(request, message->transfer, mapping, err);
        break;
    case PB__FROM_DAEMON__BODY_WINDOW:
        transfer_take_window(request->transfer, message->window);
        break;
    case PB__FROM_DAEMON__BODY_REQUEST_PROGRESS:
        request->written = message->request_progress->done;
        request->to_write = message->request_progress->total;
        break;
    case PB__FROM_DAEMON__BODY_COPIED:
        take_copied(request);
        break;
    case PB__FROM_DAEMON__BODY_STAGED:
        take_staged(request, message->staged->sequence);
        break;
    case PB__FROM_DAEMON__BODY_OUTCOME:
        request_finish(request, message->outcome, NULL);
        break;
    default:
        break;
    }
}

static dcp_request *find_request(dcp_client *client, uint64_t id) {
    dcp_request *request;
    TAILQ_FOREACH(request, &client->requests, link)
        if (request->id == id)
            break;
    return request;
}

/* Fails if the daemon is ending the connection, with the daemon's reason. */
static int handle_message(dcp_client *client, const Pb__FromDaemon *message, struct error *err) {
    Pb__FromDaemon__BodyCase body = message->body_case;
    if (body == PB__FROM_DAEMON__BODY_OUTCOME && message->request == 0)
        return error_from_message(outcome_failure(message->outcome), err);

    /* The daemon sends a staging buffer's descriptor only once, so the buffer is mapped even if its
     * request has ended. */
    struct mapping *mapping = NULL;
    if (body == PB__FROM_DAEMON__BODY_TRANSFER) {
        const Pb__Transfer *transfer = message->transfer;
        mapping = map_staging(client, transfer->staging_id, transfer->staging_size,
                              transfer->has_descriptor, err);
    } else if (body == PB__FROM_DAEMON__BODY_STAGING_BUFFER) {
        const Pb__StagingBuffer *buffer = message->staging_buffer;
        mapping = map_staging(client, buffer->id, buffer->size, buffer->has_descriptor, err);
    } else if (body == PB__FROM_DAEMON__BODY_DROP_BUFFER) {
        drop_staging(client, message->drop_buffer->staging_id);
    }

    pthread_mutex_lock(&client->mutex);
    if (body == PB__FROM_DAEMON__BODY_WELCOME) {
        client->disconnected_ms = 0;
        daemon_socket_name_node(&client->connection, message->welcome);
    } else if (body == PB__FROM_DAEMON__BODY_STAGING_BUFFER && mapping) {
        prepare_staging(client, message->staging_buffer, mapping);
    }
    dcp_request *request = find_request(client, message->request);
    if (request)
        update_request(request, message, mapping, err);
    pthread_mutex_unlock(&client->mutex);
    return 0;
}

/* Waits for the socket, or fails with -ETIMEDOUT if the daemon is silent while an answer is due.
 * Silence is counted in polls that time out, so time during which this process was stopped does not
 * count. */
static int wait_for_bytes(dcp_client *client) {
    for (uint64_t silent_ms = 0; silent_ms < client->connection.silence_ms;) {
        if (poll(&(struct pollfd){client->connection.socket, POLLIN, 0}, 1, HEARTBEAT_MS) != 0)
            return 0;
        pthread_mutex_lock(&client->mutex);
        silent_ms =
            TAILQ_EMPTY(&client->requests) && !client->steps.waiting ? 0 : silent_ms + HEARTBEAT_MS;
        pthread_mutex_unlock(&client->mutex);
    }
    return -ETIMEDOUT;
}

static int receive_once(dcp_client *client, struct error *err) {
    struct daemon_socket *connection = &client->connection;
    void *message;
    int r = frame_next(&connection->reader, &pb__from_daemon__descriptor, &message);
    if (r > 0) {
        r = handle_message(client, message, err);
        message_free(message);
        return r;
    }
    if (r == 0 && (r = wait_for_bytes(client)) == 0) {
        forks_block();
        r = frame_receive(&connection->reader, connection->socket);
        forks_allow();
    }
    return r < 0 && r != -EAGAIN ? daemon_socket_explain_error(connection, r, err) : 0;
}

static void *receive_until_closed(void *argument) {
    dcp_client *client = argument;
    struct error err;
    do {
        while (receive_once(client, &err) == 0)
            continue;
        shutdown(client->connection.socket, SHUT_RDWR);
    } while (reconnect(client, &err));
    return NULL;
}

int receiver_start(dcp_client *client, struct error *err) {
    int r = thread_start(&client->receiver, receive_until_closed, client);
    return r < 0 ? error_system(err, r, "starting a thread") : 0;
}
