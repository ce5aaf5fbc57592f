#include "client/lib/remote.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/bridge/bridge.h"
#include "common/copy/mapping.h"
#include "common/net/address.h"

/* The trainer's staging buffer only passes bytes on to the network, so a save uses few chunks of
 * it. */
enum {
    SAVE_CHUNKS = 8
};

struct remote {
    struct bridge bridge;
    struct tls_context *tls;
    struct host_port address;
    uint64_t timeout_ms;
    uint64_t allowed; /* the limit that libdcp has been given for a save */
    struct mappings mappings;
    pthread_t thread;
};

static uint64_t save_limit(const struct mirror *mirror) {
    return MIN(mirror->limit, round_down(mirror->done, mirror->chunk_size) + mirror->ring_size);
}

static int widen_window(struct bridge *bridge, struct error *err) {
    struct remote *remote = CONTAINER_OF(bridge, struct remote, bridge);
    Pb__Window window = PB__WINDOW__INIT;
    window.limit = save_limit(&bridge->mirror);
    if (window.limit <= remote->allowed)
        return 0;
    remote->allowed = window.limit;
    return frame_send(bridge->local, FROM_DAEMON(bridge->mirror.request, WINDOW, window, &window),
                      -1, err);
}

static int start_transfer(struct remote *remote, Pb__FromDaemon *message, struct error *err) {
    Pb__Transfer *transfer = message->transfer;
    int descriptor = -1;
    if (transfer->has_descriptor && ((descriptor = memfd_create("dcpd-staging", MFD_CLOEXEC)) < 0 ||
                                     ftruncate(descriptor, (off_t)transfer->staging_size) < 0)) {
        int r = error_system(err, -errno, "creating a staging buffer");
        close(descriptor);
        return r;
    }
    if (transfer->to_staging)
        transfer->ring_size = MIN(transfer->ring_size, SAVE_CHUNKS * transfer->chunk_size);
    struct mapping *mapping;
    int r =
        mappings_get(&remote->mappings, transfer->staging_id, transfer->staging_size,
                     descriptor < 0 ? -1 : fcntl(descriptor, F_DUPFD_CLOEXEC, 0), &mapping, err);
    if (r == 0)
        r = bridge_mirror(&remote->bridge, message->request, transfer, mapping->data,
                          transfer->to_staging, err);
    if (r == 0 && transfer->to_staging)
        remote->allowed = transfer->limit = save_limit(&remote->bridge.mirror);
    if (r == 0)
        r = frame_send(remote->bridge.local, message, descriptor, err);
    if (descriptor >= 0)
        close(descriptor);
    return r;
}

static int from_daemon(struct bridge *bridge, void *any, struct error *err) {
    struct remote *remote = CONTAINER_OF(bridge, struct remote, bridge);
    Pb__FromDaemon *message = any;
    Pb__FromDaemon__BodyCase body = message->body_case;
    if (body == PB__FROM_DAEMON__BODY_DATA)
        return bridge_take_data(bridge, message->request, message->data, err);
    if (body == PB__FROM_DAEMON__BODY_TRANSFER)
        return start_transfer(remote, message, err);
    if (body == PB__FROM_DAEMON__BODY_WINDOW && bridge->mirror.sending &&
        message->request == bridge->mirror.request) {
        bridge->mirror.limit = message->window->limit;
        return widen_window(bridge, err);
    }
    bridge_note(bridge, &remote->mappings, message);
    return frame_send(bridge->local, message, -1, err);
}

static int from_library(struct bridge *bridge, void *any, struct error *err) {
    const Pb__ToDaemon *message = any;
    bool progress = message->body_case == PB__TO_DAEMON__BODY_PROGRESS &&
                    message->request == bridge->mirror.request;
    return bridge_forward(bridge, message, progress ? message->progress->done : 0, err);
}

static void *serve(void *argument) {
    struct remote *remote = argument;
    struct bridge *bridge = &remote->bridge;
    const char *name = remote->address.host;
    struct error err, ignored;
    struct tls_handshake handshake = {
        .timeout_ms = remote->timeout_ms, .context = remote->tls, .names = &name, .name_count = 1};
    if (connection_secure(&bridge->remote, &handshake, &err) == 0)
        bridge_run(bridge, &err);
    error_prefix(&err, "dcpd at tcp:%s", show_host_port(name, remote->address.port).text);
    Pb__Failure failure = error_to_message(&err);
    Pb__Outcome outcome = OUTCOME(FAILURE, failure, &failure);
    frame_send(bridge->local, FROM_DAEMON(0, OUTCOME, outcome, &outcome), -1, &ignored);
    shutdown(bridge->local, SHUT_RDWR);
    shutdown(bridge->remote.socket, SHUT_RDWR);
    return NULL;
}

static int dial(struct remote *remote, struct error *err) {
    const struct host_port *address = &remote->address;
    struct shown shown = show_host_port(address->host, address->port);
    if (!*address->port)
        return error_set(err, -EINVAL, "cannot reach dcpd at tcp:%s: it needs a port", shown.text);
    int r = connection_dial(&remote->bridge.remote, address->host,
                            (uint16_t)strtoul(address->port, NULL, 10), remote->timeout_ms, err);
    if (r < 0)
        error_prefix(err, "no dcpd answers at tcp:%s", shown.text);
    return r;
}

static void release(struct remote *remote) {
    bridge_close(&remote->bridge);
    tls_context_free(remote->tls);
    mappings_free(&remote->mappings);
    free(remote);
}

int remote_open(const char *address, uint64_t timeout_ms, struct remote **out, int *socket,
                struct error *err) {
    static const struct bridge_end end = {&pb__to_daemon__descriptor, &pb__from_daemon__descriptor,
                                          from_library, from_daemon, widen_window};
    struct remote *remote = malloc(sizeof *remote);
    if (!remote)
        return error_memory(err);
    *remote = (struct remote){.bridge = {.end = &end, .local = -1, .remote.socket = -1},
                              .timeout_ms = timeout_ms};
    struct tls_files files = {getenv("DCPD_TLS_CA"), getenv("DCPD_TLS_CERT"),
                              getenv("DCPD_TLS_KEY")};
    int ends[2] = {-1, -1}, r = host_port_parse(address, &remote->address, err);
    if (r == 0)
        r = tls_context_new(&files, &remote->tls, err);
    if (r == 0)
        r = dial(remote, err);
    if (r >= 0 && socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        r = error_system(err, -errno, "making a socket");
    remote->bridge.local = ends[1];
    if (r >= 0 && (r = thread_start(&remote->thread, serve, remote)) < 0) {
        error_format(err, r, 1, "starting a thread");
        close(ends[0]);
    }
    if (r < 0) {
        release(remote);
        return r;
    }
    *out = remote;
    *socket = ends[0];
    return 0;
}

void remote_drop_descriptors(struct remote *remote) {
    close(remote->bridge.local);
    close(remote->bridge.remote.socket);
}

void remote_close(struct remote *remote) {
    pthread_join(remote->thread, NULL);
    release(remote);
}
