#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "daemon/detach.h"
#include "daemon/gpu/link.h"
#include "daemon/gpu/worker.h"
#include "daemon/log.h"
#include "daemon/member/job.h"
#include "daemon/peer/peers.h"
#include "daemon/server/gateway.h"
#include "daemon/server/listener.h"
#include "daemon/server/query.h"
#include "daemon/server/session.h"
#include "daemon/snapshot/custody.h"
#include "proto/address.h"

struct program {
    struct daemon daemon;
    uv_timer_t tick;
    uv_signal_t signals[2];
    uint64_t busy_ms; /* when it last had a client or a job in flight */
};

static void stop(struct daemon *daemon) {
    daemon->stopping = true;
    listeners_close(daemon);
    jobs_stop(daemon);
    vaults_stop(daemon);
}

static void on_signal(uv_signal_t *handle, int number) {
    struct daemon *daemon = handle->data;
    if (daemon->stopping) {
        log_line("exiting at once on a second signal");
        _exit(1);
    }
    log_line("%s: finishing what is in flight", strsignal(number));
    stop(daemon);
}

/* Takes one more step towards an empty loop. */
static void wind_down(struct program *program) {
    struct daemon *daemon = &program->daemon;
    sessions_close(daemon);
    jobs_tick(daemon);
    vaults_close(daemon);
    gpu_link_stop(daemon);
    images_expire(&daemon->images, UINT64_MAX);
    folders_expire(&daemon->folders, UINT64_MAX);
    if (!TAILQ_EMPTY(&daemon->jobs) || !TAILQ_EMPTY(&daemon->vaults) || daemon->gpu ||
        !gateway_stop(daemon) || !peers_stop(daemon) || !workers_idle(daemon->workers)) {
        uv_timer_set_repeat(&program->tick, 10);
        uv_timer_again(&program->tick);
        return;
    }
    workers_close(daemon->workers);
    uv_close((uv_handle_t *)&program->tick, NULL);
    for (size_t i = 0; i < COUNT_OF(program->signals); i++)
        uv_close((uv_handle_t *)&program->signals[i], NULL);
}

static void on_tick(uv_timer_t *tick) {
    struct program *program = tick->data;
    struct daemon *daemon = &program->daemon;
    uint64_t now = now_ms();
    listeners_tick(daemon);
    sessions_tick(daemon);
    queries_tick(daemon);
    jobs_tick(daemon);
    vaults_tick(daemon);
    gpu_link_tick(daemon);
    images_expire(&daemon->images, now);
    folders_expire(&daemon->folders, now);

    bool in_flight =
        jobs_in_flight(daemon) || vaults_in_flight(daemon) || !TAILQ_EMPTY(&daemon->queries);
    if (in_flight || !TAILQ_EMPTY(&daemon->sessions))
        program->busy_ms = now;
    if (daemon->options.embedded && !daemon->stopping && TAILQ_EMPTY(&daemon->vaults) &&
        now - program->busy_ms > daemon->options.idle_exit_ms)
        stop(daemon);
    if (daemon->stopping && !in_flight)
        wind_down(program);
}

static void forget_image(void *daemon, uint64_t id) {
    sessions_forget(daemon, id);
    gpu_link_forget(daemon, id);
}

static void reclaim_images(void *daemon) {
    vaults_reclaim(daemon);
}

/* Without a Unix socket among the flags, it listens on the default one. */
static int listen_everywhere(struct daemon *daemon, struct sockaddr_un *address,
                             struct error *err) {
    const struct options *options = &daemon->options;
    int r = peers_start(daemon, err);
    *address = (struct sockaddr_un){0};
    for (size_t i = 0; r == 0 && i < options->listen.count; i++) {
        const char *text = options->listen.at[i];
        if (strncmp(text, "tcp:", 4) == 0)
            r = listener_open_tcp(daemon, text + 4, err);
        else if ((r = address_parse(text, address, err)) == 0)
            r = listener_open(daemon, address, err);
    }
    if (r < 0 || *address->sun_path)
        return r;
    r = address_default(options->embedded ? DAEMON_EMBEDDED : DAEMON_SERVICE, address, err);
    return r < 0 ? r : listener_open(daemon, address, err);
}

static void prepare_process(void) {
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    /* Files get the mode that the trainer's umask gives them. */
    umask(0);
    /* A load holds every file that it needs open. */
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

static int start(struct program *program, struct error *err) {
    struct daemon *daemon = &program->daemon;
    int r = daemon->options.embedded ? detach(err) : 0;
    if (r < 0)
        return r;
    prepare_process();
    daemon->id = random_u64();
    daemon->cpus = machine_cpus();
    gethostname(daemon->node, sizeof daemon->node - 1);
    if (daemon->options.node)
        snprintf(daemon->node, sizeof daemon->node, "%s", daemon->options.node);
    TAILQ_INIT(&daemon->listeners);
    TAILQ_INIT(&daemon->sessions);
    TAILQ_INIT(&daemon->queries);
    TAILQ_INIT(&daemon->jobs);
    TAILQ_INIT(&daemon->vaults);
    TAILQ_INIT(&daemon->folders.all);
    if ((r = uv_loop_init(&daemon->loop)) < 0 || !(daemon->workers = workers_new(&daemon->loop)))
        return error_system(err, r < 0 ? r : -ENOMEM, "starting the event loop");
    images_init(&daemon->images, daemon->workers, daemon->options.memory, forget_image,
                reclaim_images, daemon);

    static const int numbers[] = {SIGTERM, SIGINT};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        uv_signal_init(&daemon->loop, &program->signals[i]);
        program->signals[i].data = daemon;
        uv_signal_start(&program->signals[i], on_signal, numbers[i]);
    }
    uv_timer_init(&daemon->loop, &program->tick);
    program->tick.data = program;
    program->busy_ms = now_ms();
    uv_timer_start(&program->tick, on_tick, HEARTBEAT_MS, HEARTBEAT_MS);

    struct sockaddr_un address;
    if ((r = listen_everywhere(daemon, &address, err)) < 0) {
        listeners_close(daemon);
        return r;
    }
    if (daemon->options.embedded) {
        char log_path[sizeof address.sun_path + 8];
        snprintf(log_path, sizeof log_path, "%s.log", address.sun_path);
        detach_ready(log_path);
    } else {
        custody_restore(daemon);
    }
    /* Keeps no file system from being unmounted. */
    (void)!chdir("/");
    log_line("dcpd " DCPD_VERSION " (pid %d) is listening on unix:%s, with %s of memory", getpid(),
             address.sun_path, show_size(daemon->options.memory).text);
    return 0;
}

int main(int argc, char **argv) {
    static struct program program;
    struct daemon *daemon = &program.daemon;
    struct error err;
    int r = options_parse(&daemon->options, argc, argv, &err);
    if (r != 0) {
        if (r < 0)
            fprintf(stderr, "dcpd: %s\n", err.message);
        return r < 0 ? 2 : 0;
    }
    if (daemon->options.cuda_worker)
        return gpu_worker_main();
    if (start(&program, &err) < 0) {
        fprintf(stderr, "dcpd: %s\n", err.message);
        return 1;
    }
    uv_run(&daemon->loop, UV_RUN_DEFAULT);
    uv_loop_close(&daemon->loop);
    options_free(&daemon->options);
    log_line("stopped");
    return 0;
}
