#include "client/lib/client.h"

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>

#include "client/lib/call.h"
#include "client/lib/forks.h"
#include "client/lib/launcher.h"
#include "client/lib/rejoin.h"
#include "client/lib/transfer.h"
#include "common/base/machine.h"
#include "common/copy/mover.h"
#include "common/cuda/pins.h"

enum {
    TIMEOUT_MS = 600000
};

int client_check(const dcp_client *client, struct error *err) {
    if (!client->forked)
        return 0;
    return error_set(err, -ECHILD, "a forked child cannot use its parent's connection to dcpd");
}

const char *dcp_ticket(const dcp_client *client) {
    return buffer_text(&client->line.ticket);
}

void dcp_keep_notices(dcp_client *client) {
    client->keeps_notices = true;
}

void client_send(dcp_client *client, struct span frame, const int *descriptors, size_t count) {
    pthread_mutex_lock(&client->send_mutex);
    if (frame_send_with(client->line.socket, frame, descriptors, count) < 0)
        shutdown(client->line.socket, SHUT_RDWR);
    pthread_mutex_unlock(&client->send_mutex);
}

void client_tell(dcp_client *client, const Pb__ToDaemon *message, int descriptor) {
    struct error ignored;
    pthread_mutex_lock(&client->send_mutex);
    if (frame_send(client->line.socket, message, descriptor, &ignored) < 0)
        shutdown(client->line.socket, SHUT_RDWR);
    pthread_mutex_unlock(&client->send_mutex);
}

void client_give_up(dcp_client *client, uint64_t request, const struct error *cause) {
    Pb__Failure failure = error_to_message(cause);
    client_tell(client, TO_DAEMON(request, FAILURE, failure, &failure), -1);
}

static void start_transfer(dcp_client *client, dcp_request *request, const Pb__Transfer *message,
                           struct mapping *mapping, struct error *err) {
    /* A load's next transfer comes once the one before it is done. */
    if (request && request->kind == REQUEST_LOAD)
        transfer_stop(request);
    if (request && request->state && !request->cancelled && !request->transfer &&
        (!mapping || transfer_start(request, message, mapping, err) < 0))
        client_give_up(client, request->id, err);
}

/* The rank's shards would be left out of a transfer that followed a failure here. */
static void take_gpu_decision(dcp_request *request, const Pb__Failure *refusal) {
    struct gpu_choice *choice = &request->client->gpu_choice;
    struct error err;
    if (gpu_shards_settle(request->gpu, refusal, &err) < 0) {
        request->cancelled = true;
        client_give_up(request->client, request->id, &err);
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

static struct mapping *map_staging(dcp_client *client, uint64_t staging, uint64_t size,
                                   bool has_descriptor, struct error *err) {
    struct mapping *mapping = NULL;
    forks_hold();
    int descriptor = has_descriptor ? frame_take_descriptor(&client->line.reader) : -1;
    mappings_get(&client->mappings, staging, size, descriptor, &mapping, err);
    forks_allow();
    return mapping;
}

/* After a failure, a staging buffer may be dropped before its request has been answered. */
static void forget(dcp_client *client, uint64_t staging) {
    dcp_request *request;
    TAILQ_FOREACH(request, &client->requests, link)
        if (transfer_uses(request->transfer, staging))
            transfer_stop(request);
}

static int handle(dcp_client *client, const Pb__FromDaemon *message, struct error *err) {
    /* Mapped whatever has become of the request: the daemon sends each staging buffer only once. */
    struct mapping *mapping = NULL;
    if (message->body_case == PB__FROM_DAEMON__BODY_TRANSFER)
        mapping =
            map_staging(client, message->transfer->staging_id, message->transfer->staging_size,
                        message->transfer->has_descriptor, err);
    if (message->body_case == PB__FROM_DAEMON__BODY_STAGING_BUFFER)
        mapping = map_staging(client, message->staging_buffer->id, message->staging_buffer->size,
                              message->staging_buffer->has_descriptor, err);
    if (message->body_case == PB__FROM_DAEMON__BODY_OUTCOME && message->request == 0)
        return error_from_message(outcome_failure(message->outcome), err);

    pthread_mutex_lock(&client->mutex);
    dcp_request *request;
    TAILQ_FOREACH(request, &client->requests, link)
        if (request->id == message->request)
            break;
    bool again = message->body_case == PB__FROM_DAEMON__BODY_OUTCOME && message->outcome->again;
    if (request && !again)
        repeat_drop(&request->repeat);
    if (message->body_case == PB__FROM_DAEMON__BODY_WELCOME) {
        client->lost_ms = 0;
        line_name_node(&client->line, message->welcome);
    } else if (request && again && request->repeat.frame.count) {
        request->repeat.awaited = true;
    } else if (message->body_case == PB__FROM_DAEMON__BODY_TRANSFER) {
        start_transfer(client, request, message->transfer, mapping, err);
    } else if (mapping && message->body_case == PB__FROM_DAEMON__BODY_STAGING_BUFFER) {
        prepare_staging(client, message->staging_buffer, mapping);
    } else if (request && message->body_case == PB__FROM_DAEMON__BODY_GPU_DECISION) {
        take_gpu_decision(request, message->gpu_decision->refusal);
    } else if (request && !request->cancelled &&
               message->body_case == PB__FROM_DAEMON__BODY_COPIED) {
        request_release(request);
        request->copied = true;
        if (!request->caller_confirms)
            request_confirm(request, NULL);
        pthread_cond_broadcast(&client->changed);
    } else if (message->body_case == PB__FROM_DAEMON__BODY_DROP_BUFFER) {
        forget(client, message->drop_buffer->staging_id);
    } else if (request && message->body_case == PB__FROM_DAEMON__BODY_WINDOW) {
        transfer_allow(request->transfer, message->window->limit);
    } else if (request && message->body_case == PB__FROM_DAEMON__BODY_REQUEST_PROGRESS) {
        request->written = message->request_progress->done;
        request->to_write = message->request_progress->total;
    } else if (request && message->body_case == PB__FROM_DAEMON__BODY_STAGED) {
        request_release(request);
        request->staged = true;
        client->next_sequence = MAX(client->next_sequence, message->staged->sequence + 1);
        pthread_cond_broadcast(&client->changed);
    } else if (request && message->body_case == PB__FROM_DAEMON__BODY_OUTCOME) {
        request_finish(request, message->outcome, NULL);
    }
    pthread_mutex_unlock(&client->mutex);
    if (message->body_case == PB__FROM_DAEMON__BODY_DROP_BUFFER)
        mappings_drop(&client->mappings, message->drop_buffer->staging_id);
    return 0;
}

/* Silence counts in polls that time out, so that time in which this process was itself stopped
 * does not. */
static int wait_for_bytes(dcp_client *client) {
    for (uint64_t silent_ms = 0; silent_ms < client->line.silence_ms;) {
        if (poll(&(struct pollfd){client->line.socket, POLLIN, 0}, 1, HEARTBEAT_MS) != 0)
            return 0;
        pthread_mutex_lock(&client->mutex);
        silent_ms = TAILQ_EMPTY(&client->requests) && !client->held ? 0 : silent_ms + HEARTBEAT_MS;
        pthread_mutex_unlock(&client->mutex);
    }
    return -ETIMEDOUT;
}

static int listen_once(dcp_client *client, struct error *err) {
    struct line *line = &client->line;
    void *message;
    int r = frame_next(&line->reader, &pb__from_daemon__descriptor, &message);
    if (r > 0) {
        r = handle(client, message, err);
        message_free(message);
        return r;
    }
    if (r == 0 && (r = wait_for_bytes(client)) == 0) {
        forks_hold();
        r = frame_receive(&line->reader, line->socket);
        forks_allow();
    }
    return r < 0 && r != -EAGAIN ? line_failure(line, r, err) : 0;
}

static void *listen_to_daemon(void *argument) {
    dcp_client *client = argument;
    struct error err;
    do {
        while (listen_once(client, &err) == 0)
            continue;
        shutdown(client->line.socket, SHUT_RDWR);
    } while (rejoin(client, &err));
    return NULL;
}

void client_unref(dcp_client *client) {
    if (atomic_fetch_sub(&client->references, 1) > 1)
        return;
    pthread_cond_destroy(&client->changed);
    message_free(client->hello);
    free(client);
}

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
        if (end[strspn(end, " \t\r\n")] || count < 1 || count > MOVER_MAX_THREADS)
            return error_set(err, -EINVAL, "DCPD_COPY_THREADS is '%s', but must be 1 to %d", text,
                             MOVER_MAX_THREADS);
        *copy_threads = (unsigned)count;
    }
    return options->timeout_ms
               ? 0
               : setting_duration("DCPD_TIMEOUT", TIMEOUT_MS, &options->timeout_ms, err);
}

static int open_line(dcp_client *client, const struct dcp_options *options, struct error *err) {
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

    forks_hold();
    int r = dial(&client->line, options->address, true, &hello, err);
    if (r == 0)
        r = rejoin_prepare(client, &hello, err);
    if (r == 0 && (r = thread_start(&client->listener, listen_to_daemon, client)) < 0)
        error_format(err, r, 1, "starting a thread");
    if (r == 0)
        forks_add(client);
    else
        line_close(&client->line);
    forks_allow();
    return r;
}

int dcp_connect(const struct dcp_options *given, dcp_client **out) {
    struct error *err = last_error();
    dcp_client *client = calloc(1, sizeof *client);
    if (!client)
        return error_memory(err);
    atomic_init(&client->references, 1);
    pthread_mutex_init(&client->call_mutex, NULL);
    pthread_mutex_init(&client->send_mutex, NULL);
    pthread_mutex_init(&client->mutex, NULL);
    condition_init(&client->changed);
    TAILQ_INIT(&client->requests);

    struct dcp_options options;
    int r = read_options(given, &options, &client->copy_threads, err);
    client->rank = options.rank;
    client->world_size = options.world_size;
    if (r == 0 && !(client->pool = pool_new(MOVER_MAX_THREADS)))
        r = error_memory(err);
    if (r == 0)
        r = open_line(client, &options, err);
    if (r < 0) {
        pool_free(client->pool);
        client_unref(client);
        return r;
    }
    *out = client;
    return 0;
}

int dcp_disconnect(dcp_client *client) {
    if (!client || client->forked)
        return 0;
    dcp_steps_end(client);
    dcp_request *closing = NULL;
    int closed = client->root.open ? dcp_root_close(client, 0, &closing) : 0;
    if (closing)
        closed = call_finish(closed, closing);
    calls_await(client);
    pthread_mutex_lock(&client->mutex);
    root_forget(&client->root);
    client->closing = true;
    pthread_cond_broadcast(&client->changed);
    shutdown(client->line.socket, SHUT_RDWR);
    pthread_mutex_unlock(&client->mutex);

    pthread_join(client->listener, NULL);
    pool_free(client->pool);
    watch_free(&client->watch);
    forks_hold();
    forks_remove(client);
    line_close(&client->line);
    forks_allow();

    int r = client->unheard.code;
    if (r < 0)
        *last_error() = client->unheard;
    client_unref(client);
    return r < 0 ? r : closed;
}
