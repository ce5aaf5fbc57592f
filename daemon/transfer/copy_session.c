#include "daemon/transfer/copy_session.h"

void copy_process_init(struct copy_process *process, struct channel *channel) {
    *process = (struct copy_process){.channel = channel};
    TAILQ_INIT(&process->sessions);
}

static uint64_t *find_mapped(const struct copy_process *process, uint64_t staging_id) {
    for (size_t i = 0; i < process->mapped.count; i++)
        if (process->mapped.at[i] == staging_id)
            return &process->mapped.at[i];
    return NULL;
}

bool copy_process_has_mapped(const struct copy_process *process, uint64_t staging_id) {
    return find_mapped(process, staging_id);
}

/* If there is no memory to note the mapping, the descriptor is merely sent again next time. */
static bool needs_descriptor(struct copy_process *process, const struct staging_buffer *staging) {
    if (find_mapped(process, staging->id))
        return false;
    (void)vec_push(&process->mapped, staging->id);
    return true;
}

void transfer_set_staging(Pb__Transfer *transfer, const struct allocation *allocation) {
    transfer->staging_id = allocation->staging->id;
    transfer->staging_size = allocation->staging->size;
    transfer->ring_size = allocation->ring_size;
    transfer->chunk_size = allocation->chunk_size;
}

void copy_process_send_staging(struct copy_process *process, const struct staging_buffer *staging,
                               Pb__StagingBuffer message) {
    message.id = staging->id;
    message.size = staging->size;
    message.has_descriptor = needs_descriptor(process, staging);
    channel_send(process->channel, FROM_DAEMON(0, STAGING_BUFFER, staging_buffer, &message),
                 message.has_descriptor ? staging->descriptor : -1);
}

/* Gives the positions of the chunks by which a limit rises from `from` to `to`. */
static size_t new_positions(const struct chunk_map *map, uint64_t from, uint64_t to,
                            uint32_t **positions) {
    if (!map)
        return 0;
    *positions = map->positions + from / map->chunk_size;
    return divide_up(to - from, map->chunk_size);
}

void copy_process_open(struct copy_process *process, struct copy_session *session, uint64_t request,
                       const struct allocation *allocation, Pb__Transfer *transfer) {
    int descriptor = allocation && needs_descriptor(process, allocation->staging)
                         ? allocation->staging->descriptor
                         : -1;
    if (allocation)
        transfer_set_staging(transfer, allocation);
    transfer->has_descriptor = descriptor >= 0;
    session->state = SESSION_OPEN;
    session->done = 0;
    session->limit = transfer->limit;
    session->stream_size = transfer->stream_size;
    session->process = process;
    session->request = request;
    session->map = allocation && allocation->map.positions ? &allocation->map : NULL;
    transfer->n_positions = new_positions(session->map, 0, transfer->limit, &transfer->positions);
    TAILQ_INSERT_TAIL(&process->sessions, session, link);
    channel_send(process->channel, FROM_DAEMON(request, TRANSFER, transfer, transfer), descriptor);
}

static void close_session(struct copy_session *session, enum copy_session_state state) {
    TAILQ_REMOVE(&session->process->sessions, session, link);
    session->state = state;
}

bool copy_process_receive(struct copy_process *process, const Pb__ToDaemon *message) {
    struct copy_session *session;
    TAILQ_FOREACH(session, &process->sessions, link)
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

void copy_process_forget(struct copy_process *process, uint64_t staging_id) {
    uint64_t *mapped = find_mapped(process, staging_id);
    if (!mapped)
        return;
    *mapped = process->mapped.at[--process->mapped.count];
    Pb__DropBuffer drop_buffer = PB__DROP_BUFFER__INIT;
    drop_buffer.staging_id = staging_id;
    channel_send(process->channel, FROM_DAEMON(0, DROP_BUFFER, drop_buffer, &drop_buffer), -1);
}

void copy_process_lose(struct copy_process *process, const struct error *cause) {
    vec_free(&process->mapped);
    for (struct copy_session *session; (session = TAILQ_FIRST(&process->sessions));) {
        close_session(session, SESSION_FAILED);
        session->changed(session, cause);
    }
}

void copy_session_allow(struct copy_session *session, uint64_t limit) {
    if (session->state != SESSION_OPEN || limit <= session->limit)
        return;
    Pb__Window window = PB__WINDOW__INIT;
    window.n_positions = new_positions(session->map, session->limit, limit, &window.positions);
    window.limit = session->limit = limit;
    channel_send(session->process->channel, FROM_DAEMON(session->request, WINDOW, window, &window),
                 -1);
}

void copy_session_abandon(struct copy_session *session) {
    if (session->state == SESSION_OPEN)
        close_session(session, SESSION_FAILED);
}
