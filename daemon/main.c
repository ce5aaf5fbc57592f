/* The daemon as a process: its signals, its timers and its service manager. */
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/closer.h"
#include "common/base/machine.h"
#include "common/net/address.h"
#include "common/net/openssl.h"
#include "common/store/s3/s3.h"
#include "daemon/config/command.h"
#include "daemon/daemon.h"
#include "daemon/gpu/worker.h"
#include "daemon/rpc/peers.h"
#include "daemon/server/listener.h"
#include "daemon/server/metrics_endpoint.h"
#include "daemon/service/detach.h"
#include "daemon/service/log.h"
#include "daemon/snapshot/fd_store.h"

/* As long as DCPD_TIMEOUT lets storage make no progress, and a little more. */
#define STOP_TIMEOUT_US 660000000

struct program {
    struct daemon daemon;
    uv_timer_t tick, watchdog;
    uv_prepare_t waking;
    uv_signal_t signals[3];
    uv_poll_t tether;
    uint64_t busy_ms;     /* when it last had a client or a job in flight */
    uint64_t extended_ms; /* the progress that systemd has been told of */
};

static void stop(struct daemon *daemon) {
    systemd_notify(-1, "STOPPING=1\nSTATUS=Finishing saves and flushing snapshots");
    daemon_stop(daemon);
}

static void on_signal(uv_signal_t *handle, int number) {
    struct daemon *daemon = handle->data;
    /* A terminal that closes sends more than one SIGHUP. */
    if (daemon->node.stopping && number == SIGHUP)
        return;
    if (daemon->node.stopping) {
        log_line(LOG_WARNING, "exiting at once on a second signal");
        _exit(1);
    }
    log_line(LOG_NOTICE, "%s: finishing what is in flight", strsignal(number));
    stop(daemon);
}

static void on_tether(uv_poll_t *tether, int status, int events) {
    (void)status;
    (void)events;
    uv_poll_stop(tether);
    log_line(LOG_NOTICE, "the command has ended: finishing what is in flight");
    stop(tether->data);
}

/* Takes one more step towards an empty loop. */
static void wind_down(struct program *program) {
    struct daemon *daemon = &program->daemon;
    if (!daemon_wind_down(daemon)) {
        uv_timer_set_repeat(&program->tick, 10);
        uv_timer_again(&program->tick);
        return;
    }
    uv_close((uv_handle_t *)&program->tick, NULL);
    uv_close((uv_handle_t *)&program->watchdog, NULL);
    uv_close((uv_handle_t *)&program->waking, NULL);
    for (size_t i = 0; i < COUNT_OF(program->signals); i++)
        uv_close((uv_handle_t *)&program->signals[i], NULL);
    if (daemon->node.options.tethered)
        uv_close((uv_handle_t *)&program->tether, NULL);
}

static void on_tick(uv_timer_t *tick) {
    struct program *program = tick->data;
    struct daemon *daemon = &program->daemon;
    uint64_t now = now_ms();
    daemon_tick(daemon);
    bool in_flight = daemon_in_flight(daemon);
    if (in_flight || !TAILQ_EMPTY(&daemon->clients.all))
        program->busy_ms = now;
    if (daemon->node.options.embedded && !daemon->node.stopping &&
        TAILQ_EMPTY(&daemon->caches.all) &&
        now - program->busy_ms > daemon->node.options.idle_exit_ms)
        stop(daemon);
    if (daemon->node.stopping && daemon->node.progress_ms > program->extended_ms) {
        program->extended_ms = daemon->node.progress_ms;
        systemd_notify(-1, "EXTEND_TIMEOUT_USEC=%d", STOP_TIMEOUT_US);
    }
    if (daemon->node.stopping && !in_flight)
        wind_down(program);
    else if (daemon_at_rest(daemon))
        uv_timer_stop(tick);
}

static void before_waiting(uv_prepare_t *waking) {
    struct program *program = CONTAINER_OF(waking, struct program, waking);
    if (uv_is_active((uv_handle_t *)&program->tick) || daemon_at_rest(&program->daemon))
        return;
    metrics_tick(&program->daemon.node.metrics, now_ms());
    uv_timer_start(&program->tick, on_tick, HEARTBEAT_MS, HEARTBEAT_MS);
}

static void on_watchdog(uv_timer_t *watchdog) {
    (void)watchdog;
    systemd_notify(-1, "WATCHDOG=1");
}

static void prepare_process(void) {
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    /* Schedulers send these to every process, as a warning for the trainer. */
    signal(SIGUSR1, SIG_IGN);
    signal(SIGUSR2, SIG_IGN);
    /* Files get the mode that the trainer's umask gives them. */
    umask(0);
    /* A load holds every file that it needs open. */
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

/* A tethered daemon ignores these signals. Slurm and Kubernetes may signal every process, and the
 * trainers may then want to save. */
static int handle_stop_signals(struct program *program, struct error *err) {
    static const int numbers[] = {SIGTERM, SIGINT, SIGHUP};
    struct daemon *daemon = &program->daemon;
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        struct sigaction present;
        uv_signal_init(&daemon->node.loop, &program->signals[i]);
        program->signals[i].data = daemon;
        sigaction(numbers[i], NULL, &present);
        if (daemon->node.options.tethered)
            signal(numbers[i], SIG_IGN);
        else if (numbers[i] != SIGHUP || present.sa_handler != SIG_IGN)
            uv_signal_start(&program->signals[i], on_signal, numbers[i]);
    }
    if (!daemon->node.options.tethered)
        return 0;
    if (uv_poll_init(&daemon->node.loop, &program->tether, STDIN_FILENO) < 0)
        return error_set(err, -EINVAL, "--tethered needs a pipe or socket for standard input");
    program->tether.data = daemon;
    uv_poll_start(&program->tether, UV_READABLE | UV_DISCONNECT, on_tether);
    return 0;
}

static void start_timers(struct program *program) {
    uv_loop_t *loop = &program->daemon.node.loop;
    uv_timer_init(loop, &program->tick);
    program->tick.data = program;
    program->busy_ms = now_ms();
    uv_prepare_init(loop, &program->waking);
    uv_prepare_start(&program->waking, before_waiting);
    uv_timer_init(loop, &program->watchdog);
    if (systemd_watchdog_ms())
        uv_timer_start(&program->watchdog, on_watchdog, 0, systemd_watchdog_ms());
}

static int start_listening(struct daemon *daemon, struct error *err) {
    vec_passed passed = {0};
    systemd_take_passed(&passed);
    int r = options_check_guards(&daemon->node.options, err);
    if (r == 0)
        r = peers_start(&daemon->peers, err);
    if (r == 0)
        r = listeners_open(&daemon->listeners, &passed, err);
    if (r == 0)
        r = metrics_endpoint_start(&daemon->metrics_endpoint, &daemon->jobs, err);
    if (r == 0)
        fd_store_restore(&daemon->caches, &passed);
    else
        listeners_close(&daemon->listeners);
    systemd_free_passed(&passed);
    return r;
}

static void announce(const struct daemon *daemon) {
    const char *path = daemon->listeners.address.sun_path;
    if (daemon->node.options.embedded) {
        char log_path[sizeof daemon->listeners.address.sun_path + 8];
        snprintf(log_path, sizeof log_path, "%s.log", path);
        detach_ready(log_path);
        detach_remove_old_files(path);
    }
    log_line(LOG_INFO, "dcpd " DCPD_VERSION " (pid %d) is listening on unix:%s, with %s of memory",
             getpid(), path, show_size(daemon->node.options.memory).text);
    systemd_notify(-1, "READY=1\nSTATUS=Listening on unix:%s", path);
    if (daemon->node.options.tethered)
        (void)!write(STDIN_FILENO, "", 1);
}

static int start(struct program *program, struct error *err) {
    struct daemon *daemon = &program->daemon;
    /* An embedded or tethered daemon must not notify the service manager of the trainer or launcher
     * that has started it. */
    int r = daemon->node.options.embedded   ? detach(err)
            : daemon->node.options.tethered ? 0
                                            : systemd_open(err);
    if (r < 0)
        return r;
    prepare_process();
    if (!closer_start())
        return error_memory(err);
    if ((r = daemon_init(daemon, err)) < 0)
        return r;
    start_timers(program);
    if ((r = handle_stop_signals(program, err)) < 0 || (r = start_listening(daemon, err)) < 0)
        return r;
    /* The daemon's working directory must not keep a file system from being unmounted. */
    (void)!chdir("/");
    announce(daemon);
    return 0;
}

int main(int argc, char **argv) {
    static struct program program;
    struct daemon *daemon = &program.daemon;
    struct error err;
    s3_start(argc, argv);
    tls_use(&(struct openssl){SSL_FUNCTIONS(SYMBOL_LINKED)});
    int r = command_read(&daemon->node.options, argc, argv, &err);
    if (r != 0) {
        if (r < 0)
            fprintf(stderr, "dcpd: %s\n", err.message);
        return r < 0 ? 2 : 0;
    }
    if (daemon->node.options.cuda_worker)
        return gpu_worker_main();
    if (start(&program, &err) < 0) {
        fprintf(stderr, "dcpd: %s\n", err.message);
        return 1;
    }
    uv_run(&daemon->node.loop, UV_RUN_DEFAULT);
    node_free(&daemon->node);
    closer_stop();
    log_line(LOG_INFO, "stopped");
    return daemon->node.options.tethered && daemon->node.lost_a_step;
}
