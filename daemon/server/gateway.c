#include "daemon/server/gateway.h"

#include <netinet/tcp.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/bridge/bridge.h"
#include "common/copy/mapping.h"
#include "common/net/address.h"
#include "common/net/tcp.h"
#include "daemon/server/client.h"
#include "daemon/server/confinement.h"
#include "daemon/service/log.h"

enum {
    MAX_CONNECTIONS = 4096,
    HANDSHAKE_MS = 10000
};

struct tcp_client {
    struct bridge bridge;
    struct gateway *gateway;
    struct mappings mappings;
    pthread_t thread;
    struct work ended;
};

static int from_daemon(struct bridge *bridge, void *any, struct error *err) {
    struct tcp_client *client = CONTAINER_OF(bridge, struct tcp_client, bridge);
    Pb__FromDaemon *message = any;
    struct mirror *mirror = &bridge->mirror;
    if (message->body_case == PB__FROM_DAEMON__BODY_TRANSFER) {
        const Pb__Transfer *transfer = message->transfer;
        struct mapping *mapping;
        int descriptor =
            transfer->has_descriptor ? frame_take_descriptor(&bridge->local_reader) : -1;
        int r = mappings_get(&client->mappings, transfer->staging_id, transfer->staging_size,
                             descriptor, &mapping, err);
        if (r == 0)
            r = bridge_mirror(bridge, message->request, transfer, mapping->data,
                              !transfer->to_staging, err);
        if (r < 0 || transfer->to_staging)
            return r < 0 ? r : bridge_forward(bridge, message, 0, err);
        /* The other end needs the transfer before the bytes, and its limit after them. */
        Pb__Window window = PB__WINDOW__INIT;
        window.limit = transfer->limit;
        message->transfer->limit = 0;
        r = bridge_answer(bridge, message, err);
        return r < 0
                   ? r
                   : bridge_forward(bridge, FROM_DAEMON(message->request, WINDOW, window, &window),
                                    window.limit, err);
    }
    bridge_note(bridge, &client->mappings, message);
    bool window =
        message->request == mirror->request && message->body_case == PB__FROM_DAEMON__BODY_WINDOW;
    return bridge_forward(bridge, message, window ? message->window->limit : 0, err);
}

/* Opens the message's folders and sends it to the daemon. Returns 1 if it was sent, or 0 with a
 * `refusal` if a folder could not be opened. */
static int open_and_send(struct tcp_client *client, Pb__ToDaemon *message, Pb__Call *call,
                         struct error *refusal, struct error *err) {
    Pb__Export *export = call ? call_export(call) : query_export(message->query);
    Pb__Folder *folders[] = {call ? call->folder : message->query->folder,
                             export ? export->out : NULL, export ? export->copy_from : NULL};
    bool creates[] = {call && call->kind_case == PB__CALL__KIND_SAVE, true, false};
    int descriptors[COUNT_OF(folders)], r = 0;
    size_t count = 0;
    if (!folders[0] || (call && call->gpu))
        r = error_set(refusal, -EINVAL, "over TCP, a call has a folder and no GPU handles");
    for (size_t i = 0; r >= 0 && i < COUNT_OF(folders); i++)
        if (folders[i] && (r = confined_open(&client->gateway->node->options, folders[i],
                                             creates[i], refusal)) >= 0)
            descriptors[count++] = r;

    struct buffer frame = {0};
    int sent = r < 0 ? 0 : frame_pack(message, &frame, err);
    if (r >= 0 && sent == 0) {
        sent = frame_send_with(client->bridge.local, buffer_span(&frame), descriptors, count);
        sent = sent < 0 ? error_system(err, sent, "sending to dcpd") : 1;
    }
    buffer_free(&frame);
    while (count)
        close(descriptors[--count]);
    return sent;
}

static int pass_with_folder(struct tcp_client *client, Pb__ToDaemon *message, struct error *err) {
    struct bridge *bridge = &client->bridge;
    Pb__Call *call = message->body_case == PB__TO_DAEMON__BODY_CALL ? message->call : NULL;
    struct error refusal;
    int r = open_and_send(client, message, call, &refusal, err);
    if (r != 0)
        return MIN(r, 0);
    Pb__Failure failure = error_to_message(&refusal);
    Pb__Outcome outcome = OUTCOME(FAILURE, failure, &failure);
    if (!call)
        return bridge_answer(bridge, FROM_DAEMON(message->request, OUTCOME, outcome, &outcome),
                             err);
    Pb__Call refused = *call;
    refused.kind_case = PB__CALL__KIND_REFUSAL;
    refused.folder = NULL;
    refused.refusal = &failure;
    return frame_send(bridge->local, TO_DAEMON(message->request, CALL, call, &refused), -1, err);
}

static int pass_root(struct tcp_client *client, Pb__ToDaemon *message, struct error *err) {
    Pb__Root root = *message->root;
    struct error refusal;
    int descriptor =
        root.folder ? confined_open(&client->gateway->node->options, root.folder, true, &refusal)
                    : error_set(&refusal, -EINVAL, "a root came without its folder");
    Pb__Failure failure;
    root.failure = NULL;
    if (descriptor < 0) {
        failure = error_to_message(&refusal);
        root.failure = &failure;
    }
    int r = frame_send(client->bridge.local, TO_DAEMON(message->request, ROOT, root, &root),
                       MAX(descriptor, -1), err);
    if (descriptor >= 0)
        close(descriptor);
    return r;
}

static int from_client(struct bridge *bridge, void *any, struct error *err) {
    struct tcp_client *client = CONTAINER_OF(bridge, struct tcp_client, bridge);
    Pb__ToDaemon *message = any;
    const struct mirror *mirror = &bridge->mirror;
    Pb__ToDaemon__BodyCase body = message->body_case;
    if (body == PB__TO_DAEMON__BODY_DATA)
        return bridge_take_data(bridge, message->request, message->data, err);
    if (body == PB__TO_DAEMON__BODY_ROOT)
        return pass_root(client, message, err);
    if (body == PB__TO_DAEMON__BODY_QUERY ||
        (body == PB__TO_DAEMON__BODY_CALL && message->call->kind_case != PB__CALL__KIND_REFUSAL))
        return pass_with_folder(client, message, err);
    /* A staging buffer may hold another job's bytes, which must not be saved as this rank's. */
    if (body == PB__TO_DAEMON__BODY_PROGRESS && !mirror->sending &&
        (message->request != mirror->request || message->progress->done > mirror->done))
        return 0;
    return frame_send(bridge->local, message, -1, err);
}

static void on_ended(struct work *work) {
    struct tcp_client *client = CONTAINER_OF(work, struct tcp_client, ended);
    pthread_join(client->thread, NULL);
    client->gateway->connections--;
    free(client);
}

static void *serve(void *argument) {
    struct tcp_client *client = argument;
    struct bridge *bridge = &client->bridge;
    const struct options *options = &client->gateway->node->options;
    struct error err;
    struct tls_handshake handshake = {.as_server = true,
                                      .timeout_ms = HANDSHAKE_MS,
                                      .context = client->gateway->tls,
                                      .names = options->allowed.at,
                                      .name_count = options->allowed.count};
    if (connection_secure(&bridge->remote, &handshake, &err) < 0)
        log_line(LOG_WARNING, "refused a client over TCP: %s", err.message);
    else
        bridge_run(bridge, &err);
    bridge_close(bridge);
    mappings_free(&client->mappings);
    work_submit(client->gateway->node->workers, &client->ended);
    return NULL;
}

/* A client whose node has died must not stay in its job for ever. */
static void tune(int socket) {
    static const int settings[][3] = {{IPPROTO_TCP, TCP_NODELAY, 1},
                                      {SOL_SOCKET, SO_KEEPALIVE, 1},
                                      {IPPROTO_TCP, TCP_KEEPIDLE, 15},
                                      {IPPROTO_TCP, TCP_KEEPINTVL, 5},
                                      {IPPROTO_TCP, TCP_USER_TIMEOUT, 120000}};
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        setsockopt(socket, settings[i][0], settings[i][1], &settings[i][2], sizeof(int));
}

void gateway_accept(struct gateway *gateway, int socket) {
    static const struct bridge_end end = {&pb__from_daemon__descriptor, &pb__to_daemon__descriptor,
                                          from_daemon, from_client, NULL};
    int ends[2];
    struct tcp_client *client =
        gateway->connections < MAX_CONNECTIONS ? malloc(sizeof *client) : NULL;
    if (!client || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0) {
        free(client);
        close(socket);
        return;
    }
    tune(socket);
    *client =
        (struct tcp_client){.bridge = {.end = &end, .local = ends[1], .remote.socket = socket},
                            .gateway = gateway,
                            .ended.done = on_ended};
    client_open(gateway->clients, ends[0]);
    if (thread_start(&client->thread, serve, client) == 0) {
        gateway->connections++;
    } else {
        bridge_close(&client->bridge);
        free(client);
    }
}

int gateway_listen(struct gateway *gateway, const char *text, struct error *err) {

    struct host_port address;
    int r = host_port_parse(text, &address, err);
    if (r == 0 && !gateway->tls)
        r = tls_context_new(&gateway->node->options.tls, &gateway->tls, err);
    return r < 0 ? r : tcp_listen_at(&address, err);
}

bool gateway_stop(struct gateway *gateway) {
    if (gateway->connections)
        return false;
    tls_context_free(gateway->tls);
    gateway->tls = NULL;
    return true;
}
