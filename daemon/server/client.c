#include "daemon/server/client.h"

#include <unistd.h>

#include "common/base/hash.h"
#include "common/base/machine.h"
#include "common/format/root_names.h"
#include "common/net/address.h"
#include "common/store/folder_message.h"
#include "daemon/job/calls.h"
#include "daemon/job/save_trigger.h"
#include "daemon/rpc/probe.h"
#include "daemon/server/query.h"
#include "daemon/server/status.h"
#include "daemon/service/log.h"
#include "daemon/snapshot/cache.h"

enum {
    HELLO_MS = 30000,
    CONNECTIONS_MAX = 8192,
    CONNECTIONS_OF_A_PROCESS = 256,
    ROUNDS_MAX = 4096, /* of one job: open, or kept for a rank that has yet to call */
};
#define TIMEOUT_MAX_MS ((uint64_t)365 * 24 * 3600 * 1000)

struct cached_layout {
    struct hash hash;
    struct shared_layout *layout;
};

struct client {
    struct clients *clients;
    struct trainer trainer;
    bool welcomed;
    uint64_t opened_ms;
    struct probe probe;
    struct reply_callback probe_reply;
    struct cached_layout layouts[2]; /* of its last save and its last load */
    TAILQ_ENTRY(client) link;
};

static void free_root(struct trainer *trainer) {
    if (trainer->root)
        store_unref(trainer->root->store);
    free(trainer->root);
    trainer->root = NULL;
}

static void client_close(struct client *client) {
    TAILQ_REMOVE(&client->clients->all, client, link);
    probe_cancel(&client->probe);
    free_root(&client->trainer);

    queries_drop(&client->clients->queries, &client->trainer);
    waiters_disconnect(&client->clients->jobs->node->waiters, &client->trainer);
    job_remove_trainer(&client->trainer);
    channel_close(client->trainer.process.channel);
    for (size_t i = 0; i < COUNT_OF(client->layouts); i++)
        shared_layout_unref(client->layouts[i].layout);
    free(client);
}

/* Sends the error and closes the connection. Request 0 stands for the connection as a whole. */
static void close_with_error(struct client *client, const struct error *err) {
    Pb__Outcome outcome = PB__OUTCOME__INIT;
    const struct job *job = client->trainer.job;
    log_about(LOG_WARNING,
              (struct subject){job ? job->member.job.name : NULL, -1,
                               job ? (int64_t)client->trainer.rank : -1},
              "sent pid %d away: %s", client->trainer.pid, err->message);
    client->trainer.open_requests++;
    trainer_answer(&client->trainer, 0, outcome, err);
    client_close(client);
}

static int receive_hello(struct client *client, const Pb__Hello *hello, struct error *err) {
    if (hello->protocol != PROTOCOL)
        return error_set(
            err, -EPROTONOSUPPORT,
            "dcpd " DCPD_VERSION
            " and the client are of different releases; install one release, and restart %s",
            hello->protocol > PROTOCOL ? "the daemon" : "the job");
    if (hello->job.len &&
        (!hello->timeout_ms || MAX(hello->timeout_ms, hello->silence_ms) > TIMEOUT_MAX_MS))
        return error_set(err, -EINVAL, "DCPD_TIMEOUT and DCPD_SILENCE may be at most a year");
    struct buffer ticket = {0};
    int r = hello->job.len
                ? job_add_trainer(client->clients->jobs, &client->trainer, hello, &ticket, err)
                : 0;
    Pb__Welcome welcome = PB__WELCOME__INIT;
    welcome.version = to_binary(span_of(DCPD_VERSION));
    welcome.node = to_binary(span_of(client->clients->jobs->node->name));
    welcome.ticket = to_binary(buffer_span(&ticket));
    welcome.coordinates = client->trainer.job && !client->trainer.job->link.uplink;
    client->welcomed = r == 0;
    if (client->welcomed)
        channel_send(client->trainer.process.channel, FROM_DAEMON(0, WELCOME, welcome, &welcome),
                     -1);
    buffer_free(&ticket);
    return r;
}

/* A client sends a layout only when it has changed. Otherwise the call names the cached one by its
 * hash. */
static int find_layout(struct client *client, Pb__Call *call, struct shared_layout **out,
                       struct error *err) {
    struct cached_layout *cached = &client->layouts[call->kind_case == PB__CALL__KIND_LOAD];
    struct span hash = from_binary(call->layout_hash);
    if (hash.size != sizeof cached->hash)
        return error_set(err, -EBADMSG, "a call came without its layout");
    if (!cached->layout || memcmp(hash.data, &cached->hash, hash.size) != 0) {
        shared_layout_unref(cached->layout);
        cached->layout = NULL;
        memcpy(&cached->hash, hash.data, hash.size);
        int r = call->layout.len
                    ? shared_layout_unpack(from_binary(call->layout), &cached->layout, err)
                    : error_set(err, -EBADMSG, "a call names a layout that was never sent");
        if (r < 0)
            return r;
    }
    *out = cached->layout;
    return 0;
}

/* A save, a load or a resume starts here. This gathers the call's descriptors and its layout, and
 * daemon/job/calls.c puts it into its round. A call that is invalid still goes there, as a refusal,
 * so that the other ranks' calls fail too and do not wait. */
static void receive_call(struct client *client, Pb__ToDaemon *message) {
    Pb__Call *call = message->call;
    struct channel *channel = client->trainer.process.channel;
    struct incoming_call incoming = {.message = message,
                                     .folder = call->folder ? channel_take_descriptor(channel) : -1,
                                     .gpu_socket = -1};
    struct error err;
    int r = call_export(call)
                ? query_take_export(&client->trainer, call_export(call), &incoming.export, &err)
                : 0;
    if (call->kind_case == PB__CALL__KIND_REFUSAL)
        r = error_from_message(call->refusal, &err);
    else if (call->kind_case == PB__CALL__KIND__NOT_SET)
        r = error_set(&err, -EBADMSG, "a call asks for nothing");
    else if (r == 0 && call->kind_case != PB__CALL__KIND_RESUME)
        r = find_layout(client, call, &incoming.layout, &err);
    if (call->gpu && call->gpu->has_socket)
        incoming.gpu_socket = channel_take_descriptor(channel);
    incoming.refusal = r < 0 ? &err : NULL;
    client->trainer.open_requests++;
    calls_receive(&client->trainer, incoming);
}

static void answer_saved(void *trainer, uint64_t request, const Dcpd__SaveReply *saved,
                         const struct error *err) {
    Pb__Outcome outcome = OUTCOME(DURABLE, durable, (Dcpd__SaveReply *)saved);
    trainer_answer(trainer, request, outcome, err);
}

static void answer_status(void *context, Pb__Status *status, const struct error *err) {
    const struct reply_callback *reply = context;
    struct trainer *trainer = reply->context;
    if (err) {
        answer_saved(trainer, reply->request, NULL, err);
        return;
    }
    channel_send(trainer->process.channel, FROM_DAEMON(reply->request, STATUS, status, status), -1);
    trainer->open_requests--;
}

static int open_root(struct trainer *trainer, const Pb__Root *message, struct error *err) {
    free_root(trainer);
    if (message->failure)
        return error_from_message(message->failure, err);
    struct root root = {.options = root_options_of(message->options)};
    int descriptor = channel_take_descriptor(trainer->process.channel);
    int r = store_from_message(message->folder, descriptor, &root.store, err);
    if (r < 0)
        return r;
    root.device = message->folder->device;
    root.inode = message->folder->inode;
    if (!(trainer->root = malloc(sizeof root))) {
        store_unref(root.store);
        return error_memory(err);
    }
    *trainer->root = root;
    return 0;
}

/* The rank opens a root, or closes it. Opening has no reply: a failure is kept for the rank's next
 * call of the root. */
static void receive_root(struct trainer *trainer, const Pb__ToDaemon *message) {
    trainer->root_error.code = 0;
    int r = open_root(trainer, message->root, &trainer->root_error);
    if (!message->root->closing)
        return;
    struct reply_callback reply = {answer_saved, trainer, message->request};
    trainer->open_requests++;
    if (r == 0)
        cache_close(trainer->job->jobs->caches, trainer->root, &trainer->job->member,
                    message->root->clean, reply);
    else
        reply_send(reply, -1, NULL, &trainer->root_error);
    free_root(trainer);
}

/* Handles the requests of dcpctl. Returns false for any other message. */
static bool control(struct client *client, const Pb__ToDaemon *message) {
    struct trainer *trainer = &client->trainer;
    struct reply_callback reply = {answer_saved, trainer, message->request};
    Pb__ToDaemon__BodyCase body = message->body_case;
    if (body == PB__TO_DAEMON__BODY_SAVE && trainer->job) {
        save_trigger_save_job(trainer->job, message->save, (struct reply_callback){0});
        return true;
    }
    trainer->open_requests++;
    if (body == PB__TO_DAEMON__BODY_STATUS) {
        status_report(client->clients->jobs, answer_status, &reply);
    } else if (body == PB__TO_DAEMON__BODY_PROBE && !client->probe.call) {
        client->probe_reply = reply;
        client->probe = (struct probe){.answer = answer_status, .context = &client->probe_reply};
        probe_start(&client->probe, client->clients->jobs->peers, message->probe->address);
    } else if (body == PB__TO_DAEMON__BODY_SAVE) {
        save_trigger_save(client->clients->jobs, message->save, reply);
    } else if (body == PB__TO_DAEMON__BODY_FLUSH) {
        save_trigger_flush(client->clients->jobs, message->flush, reply);
    } else {
        trainer->open_requests--;
        return false;
    }
    return true;
}

/* Returns 1 if another module has taken the message, 0 if the caller is to free it, or an error
 * that ends the connection. */
static int dispatch(struct client *client, Pb__ToDaemon *message, struct error *err) {
    struct trainer *trainer = &client->trainer;
    Pb__ToDaemon__BodyCase body = message->body_case;
    if (!client->welcomed)
        return body == PB__TO_DAEMON__BODY_HELLO
                   ? receive_hello(client, message->hello, err)
                   : error_set(err, -EBADMSG, "the first message must be a hello");
    if (control(client, message))
        return 0;
    if (!trainer->job)
        return error_set(err, -EBADMSG, "only a rank of a job may ask for that");
    switch (body) {
    case PB__TO_DAEMON__BODY_CALL:
        if (MAX(message->call->sequence,
                member_find_rank(&trainer->job->member, trainer->rank)->next_sequence) > INT64_MAX)
            return error_set(err, -EBADMSG, "a call's number is out of range");
        receive_call(client, message);
        return 1;
    case PB__TO_DAEMON__BODY_QUERY:
        query_start(&client->clients->queries, trainer, message);
        return 1;
    case PB__TO_DAEMON__BODY_STEPS:
        save_trigger_set_step_page(trainer, message->steps->counting
                                                ? channel_take_descriptor(trainer->process.channel)
                                                : -1);
        return 0;
    case PB__TO_DAEMON__BODY_ROOT:
        receive_root(trainer, message);
        return 0;
    case PB__TO_DAEMON__BODY_PROGRESS:
        copy_process_receive(&trainer->process, message);
        return 0;
    case PB__TO_DAEMON__BODY_CONFIRMATION:
        calls_confirm(trainer, message->request);
        return 0;
    case PB__TO_DAEMON__BODY_FAILURE:
        if (!copy_process_receive(&trainer->process, message)) {
            error_from_message(message->failure, err);
            calls_cancel(trainer, message->request, err);
            queries_cancel(&client->clients->queries, trainer, message->request);
        }
        return 0;
    default:
        return error_set(err, -EBADMSG, "a client may not send this request");
    }
}

static int check_backlog(const struct trainer *trainer, struct error *err) {
    if (trainer->open_requests > REQUESTS_MAX)
        return error_set(
            err, -EBUSY,
            "a connection may have at most %d requests in flight; wait for earlier ones",
            REQUESTS_MAX);
    if (trainer->job && trainer->job->member.round_count > ROUNDS_MAX)
        return error_set(
            err, -EBUSY,
            "a rank may be at most %d calls ahead of another; every rank must make the "
            "same calls",
            ROUNDS_MAX);
    return 0;
}

static void on_message(void *client, Pb__ToDaemon *message) {
    struct error err;
    int r = dispatch(client, message, &err);
    if (r != 1)
        message_free(message);
    if (r >= 0)
        r = check_backlog(&((struct client *)client)->trainer, &err);
    if (r < 0)
        close_with_error(client, &err);
}

static void on_broken(void *client, int code) {
    struct error err;
    if (code == -ECONNRESET || code == -EPIPE) {
        client_close(client);
        return;
    }
    if (code == -EMSGSIZE)
        error_format(&err, code, 0, "dcpd could not handle a message: it is over the limit of %s",
                     show_size(FRAME_MAX).text);
    else
        error_format(&err, code, 1, "dcpd could not handle a message");
    close_with_error(client, &err);
}

/* Enforces the limits on connections. The limit for one process spares trainers on TCP, which all
 * come through this process, and trainers of another PID namespace, whose pid is 0. */
static int check_room(const struct clients *clients, pid_t pid, struct error *err) {
    unsigned all = 0, own = 0;
    const struct client *client;
    TAILQ_FOREACH(client, &clients->all, link) {
        all++;
        own += client->trainer.pid == pid;
    }
    if (own >= CONNECTIONS_OF_A_PROCESS && pid && pid != getpid())
        return error_set(err, -EMFILE,
                         "a process may have at most %d connections to dcpd; close those that it "
                         "is done with",
                         CONNECTIONS_OF_A_PROCESS);
    if (all >= CONNECTIONS_MAX)
        return error_set(err, -EMFILE,
                         "dcpd serves at most %d connections; end some jobs, or start another dcpd",
                         CONNECTIONS_MAX);
    return 0;
}

void clients_init(struct clients *clients, struct jobs *jobs) {
    clients->jobs = jobs;
    TAILQ_INIT(&clients->all);
    TAILQ_INIT(&clients->queries);
}

void client_open(struct clients *clients, int socket) {
    static const struct channel_calls calls = {on_message, on_broken};
    struct error err;
    pid_t pid = 0;
    int allowed = address_check_peer(socket, false, &pid, &err);
    if (allowed == 0)
        allowed = check_room(clients, pid, &err);
    struct client *client = calloc(1, sizeof *client);
    struct channel *channel = channel_open(&clients->jobs->node->loop, socket, &calls, client);
    if (!client || !channel) {
        if (channel)
            channel_close(channel);
        free(client);
        log_line(LOG_WARNING, "sent pid %d away: out of memory", pid);
        return;
    }
    client->clients = clients;
    client->opened_ms = now_ms();
    client->trainer.pid = pid;
    copy_process_init(&client->trainer.process, channel);
    TAILQ_INSERT_TAIL(&clients->all, client, link);
    if (allowed < 0)
        close_with_error(client, &err);
}

/* Whether to disconnect the trainer now, so that it rejoins. While a daemon that is stopping waits
 * for its flush, there is no job to rejoin. */
static bool is_due_to_rejoin(const struct trainer *trainer) {
    const struct member *member = &trainer->job->member;
    return member->broken.code && !trainer->open_requests && !member->stopping &&
           !(member->cache && member->broken.code == -ESHUTDOWN);
}

void clients_tick(struct clients *clients) {
    Pb__Heartbeat heartbeat = PB__HEARTBEAT__INIT;
    struct client *client, *next;
    TAILQ_FOREACH_SAFE(client, &clients->all, link, next) {
        const struct trainer *trainer = &client->trainer;
        const struct member *member = trainer->job ? &trainer->job->member : NULL;
        bool interrupted = member && member->interrupted;
        if (trainer->open_requests || interrupted || (member && trainer->job->holding_steps))
            channel_send(trainer->process.channel, FROM_DAEMON(0, HEARTBEAT, heartbeat, &heartbeat),
                         -1);
        if (!client->welcomed && now_ms() - client->opened_ms > HELLO_MS)
            client_close(client);
        else if (interrupted && is_due_to_rejoin(trainer))
            close_with_error(client, member->rejoined && !member->all_connected
                                         ? &member->interruption
                                         : &member->broken);
    }
    queries_tick(&clients->queries);
}

void clients_forget(struct clients *clients, uint64_t staging_id) {
    struct client *client;
    TAILQ_FOREACH(client, &clients->all, link)
        copy_process_forget(&client->trainer.process, staging_id);
}

void clients_close(struct clients *clients) {
    struct client *client, *next;
    TAILQ_FOREACH_SAFE(client, &clients->all, link, next)
        client_close(client);
}
