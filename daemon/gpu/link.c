#include "daemon/gpu/link.h"

#include <sys/socket.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "daemon/gpu/worker.h"
#include "daemon/service/log.h"

enum {
    CANCEL_MS = 5000,
    UNUSED_MS = 10000,
};

struct gpu_link {
    struct daemon *daemon;
    uv_process_t process;
    struct copier copier;
    uint64_t next_request;
    uint64_t needed_ms;
};

static void hang_up(struct gpu_link *link) {
    channel_shut(link->copier.channel);
    uv_process_kill(&link->process, SIGKILL);
}

static void on_message(void *context, Pb__ToDaemon *message) {
    struct gpu_link *link = context;
    if (message->body_case == PB__TO_DAEMON__BODY_PROGRESS ||
        message->body_case == PB__TO_DAEMON__BODY_FAILURE)
        copier_receive(&link->copier, message);
    message_free(message);
}

/* The ports stay open until the process is gone, and its imports with it. */
static void on_broken(void *link, int code) {
    (void)code;
    hang_up(link);
}

static void release(uv_handle_t *process) {
    free(CONTAINER_OF(process, struct gpu_link, process));
}

static void on_exit_of(uv_process_t *process, int64_t status, int signal) {
    struct gpu_link *link = CONTAINER_OF(process, struct gpu_link, process);
    struct error cause;
    error_format(&cause, -ESRCH, 0,
                 "dcpd's CUDA worker ended (%s %d); the next call starts another, and "
                 "DCPD_GPU_TRANSPORT=copy does without one",
                 signal ? "signal" : "status", signal ? signal : (int)status);
    if (!TAILQ_EMPTY(&link->copier.ports))
        log_line(LOG_ERR, "%s", cause.message);
    link->daemon->gpu = NULL;
    copier_lose(&link->copier, &cause);
    channel_close(link->copier.channel);
    uv_close((uv_handle_t *)process, release);
}

static int spawn(struct daemon *daemon, struct error *err) {
    static const struct channel_calls calls = {on_message, on_broken};
    int ends[2];
    struct gpu_link *link = calloc(1, sizeof *link);
    if (!link || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0) {
        free(link);
        return error_system(err, -errno, "starting the CUDA worker");
    }
    struct channel *channel = channel_open(&daemon->loop, ends[0], &calls, link);
    if (!channel) {
        close(ends[1]);
        free(link);
        return error_memory(err);
    }
    uv_stdio_container_t files[WORKER_SOCKET + 1] = {
        [STDERR_FILENO] = {UV_INHERIT_FD, {.fd = STDERR_FILENO}},
        [WORKER_SOCKET] = {UV_INHERIT_FD, {.fd = ends[1]}},
    };
    /* This very program, even if an upgrade has replaced its file. */
    uv_process_options_t options = {.exit_cb = on_exit_of,
                                    .file = "/proc/self/exe",
                                    .args = (char *[]){"dcpd", "--cuda-worker", NULL},
                                    .stdio_count = COUNT_OF(files),
                                    .stdio = files};
    int r = uv_spawn(&daemon->loop, &link->process, &options);
    close(ends[1]);
    if (r < 0) {
        channel_close(channel);
        uv_close((uv_handle_t *)&link->process, release);
        return error_system(err, r, "starting the CUDA worker");
    }
    link->daemon = daemon;
    copier_init(&link->copier, channel);
    daemon->gpu = link;
    return 0;
}

int gpu_link_start(struct daemon *daemon, struct error *err) {
    return daemon->gpu ? 0 : spawn(daemon, err);
}

void gpu_link_send_staging(struct daemon *daemon, const struct staging_buffer *staging,
                           Pb__StagingBuffer message) {
    if (daemon->gpu)
        copier_send_staging(&daemon->gpu->copier, staging, message);
}

static int enclose(struct daemon *daemon, int socket, bool for_relay, struct error *err) {
    int r = gpu_link_start(daemon, err);
    if (r < 0)
        return r;
    Pb__PassedSocket enclosure = PB__PASSED_SOCKET__INIT;
    enclosure.for_relay = for_relay;
    daemon->gpu->needed_ms = now_ms();
    if (socket >= 0)
        channel_send(daemon->gpu->copier.channel,
                     FROM_DAEMON(0, PASSED_SOCKET, passed_socket, &enclosure), socket);
    return 0;
}

int gpu_link_open(struct daemon *daemon, struct port *port, const struct lease *lease,
                  Pb__Transfer *transfer, int socket, struct error *err) {
    int r = enclose(daemon, socket, false, err);
    if (r == 0)
        copier_open(&daemon->gpu->copier, port, ++daemon->gpu->next_request, lease, transfer);
    return r;
}

int gpu_link_relay(struct daemon *daemon, int socket, struct error *err) {
    return enclose(daemon, socket, true, err);
}

void gpu_link_cancel(struct daemon *daemon, struct port *port) {
    if (port->cancelled_ms)
        return;
    port->cancelled_ms = now_ms();
    Pb__Failure cancel = PB__FAILURE__INIT;
    channel_send(daemon->gpu->copier.channel, FROM_DAEMON(port->request, CANCEL, cancel, &cancel),
                 -1);
}

void gpu_link_forget(struct daemon *daemon, uint64_t staging) {
    if (daemon->gpu)
        copier_forget(&daemon->gpu->copier, staging);
}

/* A trainer's next attempt restores sooner from a snapshot that is still pinned. */
static bool has_a_snapshot(const struct gpu_link *link) {
    const struct staging_buffer *staging;
    TAILQ_FOREACH(staging, &link->daemon->staging_pool.all, link)
        if (staging->kept && copier_has_mapped(&link->copier, staging->id))
            return true;
    return false;
}

void gpu_link_tick(struct daemon *daemon, bool needed) {
    struct gpu_link *link = daemon->gpu;
    if (!link)
        return;
    uint64_t now = now_ms();
    if (needed || !TAILQ_EMPTY(&link->copier.ports))
        link->needed_ms = now;
    bool unwanted = now - link->needed_ms > (has_a_snapshot(link) ? IDLE_BUFFERS_MS : UNUSED_MS);
    const struct port *port;
    TAILQ_FOREACH(port, &link->copier.ports, link)
        unwanted |= port->cancelled_ms && now - port->cancelled_ms > CANCEL_MS;
    if (unwanted)
        hang_up(link);
}

void gpu_link_stop(struct daemon *daemon) {
    if (daemon->gpu)
        hang_up(daemon->gpu);
}

int gpu_link_pid(const struct daemon *daemon) {
    return daemon->gpu ? daemon->gpu->process.pid : 0;
}
