#include "daemon/transfer/copier.h"

void copier_init(struct copier *copier, struct channel *channel) {
    *copier = (struct copier){.channel = channel};
    TAILQ_INIT(&copier->sessions);
}

static uint64_t *find_mapped(const struct copier *copier, uint64_t staging) {
    for (size_t i = 0; i < copier->mapped.count; i++)
        if (copier->mapped.at[i] == staging)
            return &copier->mapped.at[i];
    return NULL;
}

bool copier_has_mapped(const struct copier *copier, uint64_t staging) {
    return find_mapped(copier, staging);
}

/* Without memory to note it, the descriptor is merely sent again next time. */
static bool needs_descriptor(struct copier *copier, const struct staging_buffer *staging) {
    if (find_mapped(copier, staging->id))
        return false;
    (void)vec_push(&copier->mapped, staging->id);
    return true;
}

void transfer_set_staging(Pb__Transfer *transfer, const struct allocation *allocation) {
    transfer->staging_id = allocation->staging->id;
    transfer->staging_size = allocation->staging->size;
    transfer->ring_size = allocation->ring_size;
    transfer->chunk_size = allocation->chunk_size;
}

void copier_send_staging(struct copier *copier, const struct staging_buffer *staging,
                         Pb__StagingBuffer message) {
    message.id = staging->id;
    message.size = staging->size;
    message.has_descriptor = needs_descriptor(copier, staging);
    channel_send(copier->channel, FROM_DAEMON(0, STAGING_BUFFER, staging_buffer, &message),
                 message.has_descriptor ? staging->descriptor : -1);
}

void copier_open(struct copier *copier, struct copy_session *session, uint64_t request,
                 const struct allocation *allocation, Pb__Transfer *transfer) {
    int descriptor = allocation && needs_descriptor(copier, allocation->staging)
                         ? allocation->staging->descriptor
                         : -1;
    if (allocation)
        transfer_set_staging(transfer, allocation);
    transfer->has_descriptor = descriptor >= 0;
    session->state = SESSION_OPEN;
    session->done = 0;
    session->limit = transfer->limit;
    session->stream_size = transfer->stream_size;
    session->copier = copier;
    session->request = request;
    TAILQ_INSERT_TAIL(&copier->sessions, session, link);
    channel_send(copier->channel, FROM_DAEMON(request, TRANSFER, transfer, transfer), descriptor);
}

static void close_session(struct copy_session *session, enum copy_session_state state) {
    TAILQ_REMOVE(&session->copier->sessions, session, link);
    session->state = state;
}

bool copier_receive(struct copier *copier, const Pb__ToDaemon *message) {
    struct copy_session *session;
    TAILQ_FOREACH(session, &copier->sessions, link)
        if (session->request == message->request)
            break;
    if (!session)
        return false;
    struct error err = {0};
    if (message->body_case != PB__TO_DAEMON__BODY_PROGRESS)
        error_from_message(message->failure, &err);
    else if (message->progress->done > session->stream_size)
        error_format(&err, -EBADMSG, 0, "a copy went past the end of its stream");
    else if (!session->inspect || session->inspect(session, message->progress, &err) == 0)
        session->done = MAX(session->done, message->progress->done);
    session->answered |= !err.code;
    if (err.code || session->done == session->stream_size)
        close_session(session, err.code ? SESSION_FAILED : SESSION_DONE);
    session->changed(session, err.code ? &err : NULL);
    return true;
}

void copier_forget(struct copier *copier, uint64_t staging) {
    uint64_t *mapped = find_mapped(copier, staging);
    if (!mapped)
        return;
    *mapped = copier->mapped.at[--copier->mapped.count];
    Pb__DropBuffer drop_buffer = PB__DROP_BUFFER__INIT;
    drop_buffer.staging_id = staging;
    channel_send(copier->channel, FROM_DAEMON(0, DROP_BUFFER, drop_buffer, &drop_buffer), -1);
}

void copier_lose(struct copier *copier, const struct error *cause) {
    vec_free(&copier->mapped);
    for (struct copy_session *session; (session = TAILQ_FIRST(&copier->sessions));) {
        close_session(session, SESSION_FAILED);
        session->changed(session, cause);
    }
}

void copy_session_allow(struct copy_session *session, uint64_t limit) {
    if (session->state != SESSION_OPEN || limit <= session->limit)
        return;
    Pb__Window window = PB__WINDOW__INIT;
    window.limit = session->limit = limit;
    channel_send(session->copier->channel, FROM_DAEMON(session->request, WINDOW, window, &window),
                 -1);
}

void copy_session_abandon(struct copy_session *session) {
    if (session->state == SESSION_OPEN)
        close_session(session, SESSION_FAILED);
}
