#include "daemon/gpu/worker_process.h"

#include <sys/socket.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "daemon/gpu/worker.h"
#include "daemon/service/log.h"

enum {
    CANCEL_MS = 5000,
    UNUSED_MS = 10000,
};

struct running_worker {
    struct gpu_process *gpu;
    uv_process_t process;
    struct copy_process copying;
    uint64_t next_request;
    uint64_t needed_ms;
};

static void hang_up(struct running_worker *worker) {
    channel_shut(worker->copying.channel);
    uv_process_kill(&worker->process, SIGKILL);
}

static void on_message(void *context, Pb__ToDaemon *message) {
    struct running_worker *worker = context;
    if (message->body_case == PB__TO_DAEMON__BODY_PROGRESS ||
        message->body_case == PB__TO_DAEMON__BODY_FAILURE)
        copy_process_receive(&worker->copying, message);
    message_free(message);
}

/* The copy sessions stay open until the process has exited, since only then has it released the
 * trainers' memory. */
static void on_broken(void *worker, int code) {
    (void)code;
    hang_up(worker);
}

static void release(uv_handle_t *process) {
    free(CONTAINER_OF(process, struct running_worker, process));
}

static void on_exit_of(uv_process_t *process, int64_t status, int signal) {
    struct running_worker *worker = CONTAINER_OF(process, struct running_worker, process);
    struct error cause;
    error_format(&cause, -ESRCH, 0,
                 "dcpd's CUDA worker ended (%s %d); the next call starts another, and "
                 "DCPD_GPU_TRANSPORT=copy does without one",
                 signal ? "signal" : "status", signal ? signal : (int)status);
    if (!TAILQ_EMPTY(&worker->copying.sessions))
        log_line(LOG_ERR, "%s", cause.message);
    worker->gpu->running = NULL;
    copy_process_lose(&worker->copying, &cause);
    channel_close(worker->copying.channel);
    uv_close((uv_handle_t *)process, release);
}

static int spawn(struct gpu_process *gpu, struct error *err) {
    static const struct channel_calls calls = {on_message, on_broken};
    int ends[2];
    struct running_worker *worker = calloc(1, sizeof *worker);
    if (!worker || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0) {
        free(worker);
        return error_system(err, -errno, "starting the CUDA worker");
    }
    struct channel *channel = channel_open(&gpu->node->loop, ends[0], &calls, worker);
    if (!channel) {
        close(ends[1]);
        free(worker);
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
    int r = uv_spawn(&gpu->node->loop, &worker->process, &options);
    close(ends[1]);
    if (r < 0) {
        channel_close(channel);
        uv_close((uv_handle_t *)&worker->process, release);
        return error_system(err, r, "starting the CUDA worker");
    }
    worker->gpu = gpu;
    copy_process_init(&worker->copying, channel);
    gpu->running = worker;
    return 0;
}

int gpu_process_start(struct gpu_process *gpu, struct error *err) {
    return gpu->running ? 0 : spawn(gpu, err);
}

void gpu_process_send_staging(struct gpu_process *gpu, const struct staging_buffer *staging,
                              Pb__StagingBuffer message) {
    if (gpu->running)
        copy_process_send_staging(&gpu->running->copying, staging, message);
}

static int pass_socket(struct gpu_process *gpu, int socket, bool for_relay, struct error *err) {
    int r = gpu_process_start(gpu, err);
    if (r < 0)
        return r;
    Pb__PassedSocket passed = PB__PASSED_SOCKET__INIT;
    passed.for_relay = for_relay;
    gpu->running->needed_ms = now_ms();
    if (socket >= 0)
        channel_send(gpu->running->copying.channel,
                     FROM_DAEMON(0, PASSED_SOCKET, passed_socket, &passed), socket);
    return 0;
}

int gpu_process_open(struct gpu_process *gpu, struct copy_session *session,
                     const struct allocation *allocation, Pb__Transfer *transfer, int socket,
                     struct error *err) {
    int r = pass_socket(gpu, socket, false, err);
    if (r == 0)
        copy_process_open(&gpu->running->copying, session, ++gpu->running->next_request, allocation,
                          transfer);
    return r;
}

int gpu_process_relay(struct gpu_process *gpu, int socket, struct error *err) {
    return pass_socket(gpu, socket, true, err);
}

void gpu_process_cancel(struct gpu_process *gpu, struct copy_session *session) {
    if (session->cancelled_ms)
        return;
    session->cancelled_ms = now_ms();
    Pb__Failure cancel = PB__FAILURE__INIT;
    channel_send(gpu->running->copying.channel,
                 FROM_DAEMON(session->request, CANCEL, cancel, &cancel), -1);
}

void gpu_process_forget(struct gpu_process *gpu, uint64_t staging_id) {
    if (gpu->running)
        copy_process_forget(&gpu->running->copying, staging_id);
}

/* A trainer's next attempt restores sooner from a snapshot that is still pinned. */
static bool has_a_snapshot(const struct running_worker *worker) {
    const struct staging_buffer *staging;
    TAILQ_FOREACH(staging, &worker->gpu->staging_pool->all, link)
        if (staging->kept && copy_process_has_mapped(&worker->copying, staging->id))
            return true;
    return false;
}

void gpu_process_tick(struct gpu_process *gpu, bool needed) {
    struct running_worker *worker = gpu->running;
    if (!worker)
        return;
    uint64_t now = now_ms();
    if (needed || !TAILQ_EMPTY(&worker->copying.sessions))
        worker->needed_ms = now;
    bool unwanted =
        now - worker->needed_ms > (has_a_snapshot(worker) ? IDLE_BUFFERS_MS : UNUSED_MS);
    const struct copy_session *session;
    TAILQ_FOREACH(session, &worker->copying.sessions, link)
        unwanted |= session->cancelled_ms && now - session->cancelled_ms > CANCEL_MS;
    if (unwanted)
        hang_up(worker);
}

void gpu_process_stop(struct gpu_process *gpu) {
    if (gpu->running)
        hang_up(gpu->running);
}

int gpu_process_pid(const struct gpu_process *gpu) {
    return gpu->running ? gpu->running->process.pid : 0;
}
