#include "daemon/io/copier.h"

void copier_init(struct copier *copier, struct channel *channel) {
    *copier = (struct copier){.channel = channel};
    TAILQ_INIT(&copier->ports);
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

void transfer_set_staging(Pb__Transfer *transfer, const struct lease *lease) {
    transfer->staging_id = lease->staging->id;
    transfer->staging_size = lease->staging->size;
    transfer->ring_size = lease->ring_size;
    transfer->chunk_size = lease->chunk_size;
}

void copier_send_staging(struct copier *copier, const struct staging_buffer *staging,
                         Pb__StagingBuffer message) {
    message.id = staging->id;
    message.size = staging->size;
    message.has_descriptor = needs_descriptor(copier, staging);
    channel_send(copier->channel, FROM_DAEMON(0, STAGING_BUFFER, staging_buffer, &message),
                 message.has_descriptor ? staging->descriptor : -1);
}

void copier_open(struct copier *copier, struct port *port, uint64_t request,
                 const struct lease *lease, Pb__Transfer *transfer) {
    int descriptor =
        lease && needs_descriptor(copier, lease->staging) ? lease->staging->descriptor : -1;
    if (lease)
        transfer_set_staging(transfer, lease);
    transfer->has_descriptor = descriptor >= 0;
    port->state = PORT_OPEN;
    port->done = 0;
    port->limit = transfer->limit;
    port->stream_size = transfer->stream_size;
    port->copier = copier;
    port->request = request;
    TAILQ_INSERT_TAIL(&copier->ports, port, link);
    channel_send(copier->channel, FROM_DAEMON(request, TRANSFER, transfer, transfer), descriptor);
}

static void close_port(struct port *port, enum port_state state) {
    TAILQ_REMOVE(&port->copier->ports, port, link);
    port->state = state;
}

bool copier_receive(struct copier *copier, const Pb__ToDaemon *message) {
    struct port *port;
    TAILQ_FOREACH(port, &copier->ports, link)
        if (port->request == message->request)
            break;
    if (!port)
        return false;
    struct error err = {0};
    if (message->body_case != PB__TO_DAEMON__BODY_PROGRESS)
        error_from_message(message->failure, &err);
    else if (message->progress->done > port->stream_size)
        error_format(&err, -EBADMSG, 0, "a copy went past the end of its stream");
    else if (!port->inspect || port->inspect(port, message->progress, &err) == 0)
        port->done = MAX(port->done, message->progress->done);
    port->answered |= !err.code;
    if (err.code || port->done == port->stream_size)
        close_port(port, err.code ? PORT_FAILED : PORT_DONE);
    port->changed(port, err.code ? &err : NULL);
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
    for (struct port *port; (port = TAILQ_FIRST(&copier->ports));) {
        close_port(port, PORT_FAILED);
        port->changed(port, cause);
    }
}

void port_allow(struct port *port, uint64_t limit) {
    if (port->state != PORT_OPEN || limit <= port->limit)
        return;
    Pb__Window window = PB__WINDOW__INIT;
    window.limit = port->limit = limit;
    channel_send(port->copier->channel, FROM_DAEMON(port->request, WINDOW, window, &window), -1);
}

void port_abandon(struct port *port) {
    if (port->state == PORT_OPEN)
        close_port(port, PORT_FAILED);
}
