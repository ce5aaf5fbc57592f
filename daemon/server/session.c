#include "daemon/server/session.h"

#include <unistd.h>

#include "common/base/hash.h"
#include "common/base/machine.h"
#include "common/net/address.h"
#include "common/store/folder_message.h"
#include "daemon/member/steering.h"
#include "daemon/peer/probe.h"
#include "daemon/server/query.h"
#include "daemon/server/status.h"
#include "daemon/service/log.h"
#include "daemon/snapshot/vault.h"

enum {
    HELLO_MS = 30000,
    CONNECTIONS_MAX = 8192,
    CONNECTIONS_OF_A_PROCESS = 256,
    ROUNDS_MAX = 4096, /* that a job has open, or keeps for a rank that has yet to call them */
};
#define TIMEOUT_MAX_MS ((uint64_t)365 * 24 * 3600 * 1000)

struct cached_layout {
    struct hash hash;
    struct shared_layout *layout;
};

struct session {
    struct daemon *daemon;
    struct trainer trainer;
    bool welcomed;
    uint64_t opened_ms;
    struct probe probe;
    struct asker prober;
    struct cached_layout layouts[2]; /* of its last save and its last load */
    TAILQ_ENTRY(session) link;
};

static void free_root(struct trainer *trainer) {
    if (trainer->root)
        store_unref(trainer->root->store);
    free(trainer->root);
    trainer->root = NULL;
}

static void session_close(struct session *session) {
    TAILQ_REMOVE(&session->daemon->sessions, session, link);
    probe_cancel(&session->probe);
    free_root(&session->trainer);
    vaults_drop_asker(session->daemon, &session->trainer);
    queries_drop(session->daemon, &session->trainer);
    steering_drop(session->daemon, &session->trainer);
    job_leave(&session->trainer);
    channel_close(session->trainer.copier.channel);
    for (size_t i = 0; i < COUNT_OF(session->layouts); i++)
        shared_layout_unref(session->layouts[i].layout);
    free(session);
}

/* Request 0 stands for the connection as a whole. */
static void dismiss(struct session *session, const struct error *err) {
    Pb__Outcome outcome = PB__OUTCOME__INIT;
    const struct job *job = session->trainer.job;
    log_about(
        LOG_WARNING,
        (struct subject){job ? job->name : NULL, -1, job ? (int64_t)session->trainer.rank : -1},
        "sent pid %d away: %s", session->trainer.pid, err->message);
    session->trainer.waiting++;
    trainer_answer(&session->trainer, 0, &outcome, err);
    session_close(session);
}

static int greet(struct session *session, const Pb__Hello *hello, struct error *err) {
    if (hello->protocol != PROTOCOL)
        return error_set(err, -EPROTONOSUPPORT,
                         "dcpd " DCPD_VERSION " and the client are of different releases; %s",
                         hello->protocol > PROTOCOL ? "upgrade the daemon, and restart it"
                                                    : "upgrade the client, and restart the job");
    if (hello->job.len &&
        (!hello->timeout_ms || MAX(hello->timeout_ms, hello->silence_ms) > TIMEOUT_MAX_MS))
        return error_set(err, -EINVAL, "DCPD_TIMEOUT and DCPD_SILENCE may be at most a year");
    struct buffer ticket = {0};
    int r = hello->job.len ? job_seat(session->daemon, &session->trainer, hello, &ticket, err) : 0;
    Pb__Welcome welcome = PB__WELCOME__INIT;
    welcome.version = to_binary(span_of(DCPD_VERSION));
    welcome.node = to_binary(span_of(session->daemon->node));
    welcome.ticket = to_binary(buffer_span(&ticket));
    welcome.coordinates = session->trainer.job && !session->trainer.job->uplink;
    session->welcomed = r == 0;
    if (session->welcomed)
        channel_send(session->trainer.copier.channel, FROM_DAEMON(0, WELCOME, welcome, &welcome),
                     -1);
    buffer_free(&ticket);
    return r;
}

static int find_layout(struct session *session, Pb__Call *call, struct shared_layout **out,
                       struct error *err) {
    struct cached_layout *cached = &session->layouts[call->kind_case == PB__CALL__KIND_LOAD];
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

static void take_call(struct session *session, Pb__ToDaemon *message) {
    Pb__Call *call = message->call;
    int descriptor = call->folder ? channel_take_descriptor(session->trainer.copier.channel) : -1;
    struct shared_layout *layout = NULL;
    struct attachments attachments = {NULL, -1};
    struct error err;
    int r;
    if (call_export(call) &&
        query_take_export(&session->trainer, call_export(call), &attachments.export, &err) < 0)
        r = error_code(&err);
    else if (call->kind_case == PB__CALL__KIND_REFUSAL)
        r = error_from_message(call->refusal, &err);
    else if (call->kind_case == PB__CALL__KIND__NOT_SET)
        r = error_set(&err, -ENOTSUP, "dcpd " DCPD_VERSION " does not know this call; upgrade it");
    else if (call->kind_case == PB__CALL__KIND_RESUME)
        r = 0;
    else
        r = find_layout(session, call, &layout, &err);
    if (call->gpu && call->gpu->has_socket)
        attachments.gpu_socket = channel_take_descriptor(session->trainer.copier.channel);
    session->trainer.waiting++;
    job_call(&session->trainer, message, descriptor, layout, r < 0 ? &err : NULL);
    job_attach(&session->trainer, attachments);
}

static void answer_saved(void *trainer, uint64_t request, const Dcpd__SaveReply *reply,
                         const struct error *err) {
    Pb__Outcome outcome = OUTCOME(DURABLE, durable, (Dcpd__SaveReply *)reply);
    trainer_answer(trainer, request, &outcome, err);
}

static void answer_status(void *context, Pb__Status *status, const struct error *err) {
    const struct asker *asker = context;
    struct trainer *trainer = asker->context;
    if (err) {
        answer_saved(trainer, asker->request, NULL, err);
        return;
    }
    channel_send(trainer->copier.channel, FROM_DAEMON(asker->request, STATUS, status, status), -1);
    trainer->waiting--;
}

static int open_root(struct trainer *trainer, const Pb__Root *message, struct error *err) {
    free_root(trainer);
    if (message->failure)
        return error_from_message(message->failure, err);
    struct root root = {.options = root_options_of(message->options)};
    int descriptor = channel_take_descriptor(trainer->copier.channel);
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

static void take_root(struct trainer *trainer, const Pb__ToDaemon *message) {
    trainer->root_error.code = 0;
    int r = open_root(trainer, message->root, &trainer->root_error);
    if (!message->root->closing)
        return;
    struct asker asker = {answer_saved, trainer, message->request};
    trainer->waiting++;
    if (r == 0)
        vault_close(trainer->job, trainer->root, message->root->clean, asker);
    else
        asker_tell(asker, -1, NULL, &trainer->root_error);
    free_root(trainer);
}

/* What dcpctl asks. Returns false for any other message. */
static bool control(struct session *session, const Pb__ToDaemon *message) {
    struct trainer *trainer = &session->trainer;
    struct asker asker = {answer_saved, trainer, message->request};
    Pb__ToDaemon__BodyCase body = message->body_case;
    if (body == PB__TO_DAEMON__BODY_SAVE && trainer->job) {
        steering_save_job(trainer->job, message->save, (struct asker){0});
        return true;
    }
    trainer->waiting++;
    if (body == PB__TO_DAEMON__BODY_STATUS) {
        status_report(session->daemon, answer_status, &asker);
    } else if (body == PB__TO_DAEMON__BODY_PROBE && !session->probe.call) {
        session->prober = asker;
        session->probe = (struct probe){.answer = answer_status, .context = &session->prober};
        probe_start(&session->probe, session->daemon, message->probe->address);
    } else if (body == PB__TO_DAEMON__BODY_SAVE) {
        steering_save(session->daemon, message->save, asker);
    } else if (body == PB__TO_DAEMON__BODY_FLUSH) {
        steering_flush(session->daemon, message->flush, asker);
    } else {
        trainer->waiting--;
        return false;
    }
    return true;
}

/* Returns 1 if the message has been handed on. */
static int dispatch(struct session *session, Pb__ToDaemon *message, struct error *err) {
    struct trainer *trainer = &session->trainer;
    Pb__ToDaemon__BodyCase body = message->body_case;
    if (!session->welcomed)
        return body == PB__TO_DAEMON__BODY_HELLO
                   ? greet(session, message->hello, err)
                   : error_set(err, -EBADMSG, "the first message must be a hello");
    if (control(session, message))
        return 0;
    if (!trainer->job)
        return error_set(err, -EBADMSG, "only a rank of a job may ask for that");
    switch (body) {
    case PB__TO_DAEMON__BODY_CALL:
        if (MAX(message->call->sequence, trainer->next_sequence) > INT64_MAX)
            return error_set(err, -EBADMSG, "a call's number is out of range");
        take_call(session, message);
        return 1;
    case PB__TO_DAEMON__BODY_QUERY:
        query_start(session->daemon, trainer, message);
        return 1;
    case PB__TO_DAEMON__BODY_STEPS:
        steering_set_step_page(trainer, message->steps->counting
                                            ? channel_take_descriptor(trainer->copier.channel)
                                            : -1);
        return 0;
    case PB__TO_DAEMON__BODY_ROOT:
        take_root(trainer, message);
        return 0;
    case PB__TO_DAEMON__BODY_PROGRESS:
        copier_receive(&trainer->copier, message);
        return 0;
    case PB__TO_DAEMON__BODY_CONFIRMATION:
        job_confirm(trainer, message->request);
        return 0;
    case PB__TO_DAEMON__BODY_FAILURE:
        if (!copier_receive(&trainer->copier, message)) {
            error_from_message(message->failure, err);
            job_cancel(trainer, message->request, err);
            queries_cancel(session->daemon, trainer, message->request);
        }
        return 0;
    default:
        return error_set(err, -ENOTSUP,
                         "dcpd " DCPD_VERSION " does not know this request; upgrade it");
    }
}

static int check_backlog(const struct trainer *trainer, struct error *err) {
    if (trainer->waiting > REQUESTS_MAX)
        return error_set(
            err, -EBUSY,
            "a connection may have at most %d requests in flight; wait for earlier ones",
            REQUESTS_MAX);
    if (trainer->job && trainer->job->part_count > ROUNDS_MAX)
        return error_set(
            err, -EBUSY,
            "a rank may be at most %d calls ahead of another; every rank must make the "
            "same calls",
            ROUNDS_MAX);
    return 0;
}

static void on_message(void *session, Pb__ToDaemon *message) {
    struct error err;
    int r = dispatch(session, message, &err);
    if (r != 1)
        message_free(message);
    if (r >= 0)
        r = check_backlog(&((struct session *)session)->trainer, &err);
    if (r < 0)
        dismiss(session, &err);
}

static void on_broken(void *session, int code) {
    struct error err;
    if (code == -ECONNRESET || code == -EPIPE) {
        session_close(session);
        return;
    }
    if (code == -EMSGSIZE)
        error_format(&err, code, 0, "dcpd could not handle a message: it is over the limit of %s",
                     show_size(FRAME_MAX).text);
    else
        error_format(&err, code, 1, "dcpd could not handle a message");
    dismiss(session, &err);
}

/* Trainers on TCP come through this process, and those of another PID namespace have no number. */
static int check_room(const struct daemon *daemon, pid_t pid, struct error *err) {
    unsigned all = 0, own = 0;
    const struct session *session;
    TAILQ_FOREACH(session, &daemon->sessions, link) {
        all++;
        own += session->trainer.pid == pid;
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

void session_open(struct daemon *daemon, int socket) {
    static const struct channel_calls calls = {on_message, on_broken};
    struct error err;
    pid_t pid = 0;
    int allowed = address_check_peer(socket, false, &pid, &err);
    if (allowed == 0)
        allowed = check_room(daemon, pid, &err);
    struct session *session = calloc(1, sizeof *session);
    struct channel *channel = channel_open(&daemon->loop, socket, &calls, session);
    if (!session || !channel) {
        if (channel)
            channel_close(channel);
        free(session);
        log_line(LOG_WARNING, "sent pid %d away: out of memory", pid);
        return;
    }
    session->daemon = daemon;
    session->opened_ms = now_ms();
    session->trainer.pid = pid;
    copier_init(&session->trainer.copier, channel);
    TAILQ_INSERT_TAIL(&daemon->sessions, session, link);
    if (allowed < 0)
        dismiss(session, &err);
}

/* While a daemon that is stopping has its flush made, there is no job to come back to. */
static bool is_due_to_rejoin(const struct trainer *trainer) {
    const struct job *job = trainer->job;
    return job->broken.code && !trainer->waiting && !job->daemon->stopping &&
           !(job->vault && job->broken.code == -ESHUTDOWN);
}

void sessions_tick(struct daemon *daemon) {
    Pb__Heartbeat heartbeat = PB__HEARTBEAT__INIT;
    struct session *session, *next;
    TAILQ_FOREACH_SAFE(session, &daemon->sessions, link, next) {
        const struct trainer *trainer = &session->trainer;
        bool interrupted = trainer->job && trainer->job->interrupted;
        if (trainer->waiting || interrupted || (trainer->job && trainer->job->holding))
            channel_send(session->trainer.copier.channel,
                         FROM_DAEMON(0, HEARTBEAT, heartbeat, &heartbeat), -1);
        if (!session->welcomed && now_ms() - session->opened_ms > HELLO_MS)
            session_close(session);
        else if (interrupted && is_due_to_rejoin(trainer))
            dismiss(session, trainer->job->rejoined && !trainer->job->complete
                                 ? &trainer->job->interruption
                                 : &trainer->job->broken);
    }
}

void sessions_forget(struct daemon *daemon, uint64_t staging) {
    struct session *session;
    TAILQ_FOREACH(session, &daemon->sessions, link)
        copier_forget(&session->trainer.copier, staging);
}

void sessions_close(struct daemon *daemon) {
    struct session *session, *next;
    TAILQ_FOREACH_SAFE(session, &daemon->sessions, link, next)
        session_close(session);
}
