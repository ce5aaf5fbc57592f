#include "daemon/daemon.h"

#include "common/base/machine.h"
#include "common/base/memory.h"
#include "daemon/job/round.h"
#include "daemon/server/control.h"

static void forget_staging(void *context, uint64_t id) {
    struct daemon *daemon = context;
    clients_forget(&daemon->clients, id);
    gpu_process_forget(&daemon->gpu, id);
}

static void evict_snapshots(void *context) {
    struct daemon *daemon = context;
    caches_evict(&daemon->caches);
}

/* The owner of a staging buffer is a job's member. */
static bool has_process(const void *owner, pid_t pid) {
    return job_has_process(job_of(owner), pid);
}

/* The pages of a staging buffer count against the process that first touches them. */
static int64_t memory_to_spare_for(const void *owner) {
    const struct trainer *trainer = owner ? TAILQ_FIRST(&job_of(owner)->trainers) : NULL;
    return memory_to_spare(trainer ? trainer->pid : 0);
}

static void on_cache_changed(void *jobs) {
    rounds_wake_awaiting(jobs);
}

int daemon_init(struct daemon *daemon, struct error *err) {
    static const struct staging_calls calls = {forget_staging, evict_snapshots, has_process,
                                               memory_to_spare_for};
    struct node *node = &daemon->node;
    int r = node_init(node, err);
    if (r < 0)
        return r;
    staging_pool_init(&daemon->staging_pool, node->workers, node->options.memory, &calls, daemon);
    TAILQ_INIT(&daemon->folders.all);
    daemon->gpu = (struct gpu_process){.node = node, .staging_pool = &daemon->staging_pool};
    daemon->peers = (struct peers){
        .node = node, .serve_control = control_serve, .control_context = &daemon->jobs};
    daemon->caches = (struct caches){.node = node,
                                     .staging_pool = &daemon->staging_pool,
                                     .changed = on_cache_changed,
                                     .context = &daemon->jobs};
    TAILQ_INIT(&daemon->caches.all);
    daemon->jobs = (struct jobs){.node = node,
                                 .staging_pool = &daemon->staging_pool,
                                 .folders = &daemon->folders,
                                 .gpu = &daemon->gpu,
                                 .peers = &daemon->peers,
                                 .caches = &daemon->caches};
    jobs_init(&daemon->jobs);
    clients_init(&daemon->clients, &daemon->jobs);
    daemon->gateway = (struct gateway){.node = node, .clients = &daemon->clients};
    daemon->listeners =
        (struct listeners){.node = node, .clients = &daemon->clients, .gateway = &daemon->gateway};
    TAILQ_INIT(&daemon->listeners.all);
    return 0;
}

void daemon_tick(struct daemon *daemon) {
    uint64_t now = now_ms();
    listeners_tick(&daemon->listeners);
    clients_tick(&daemon->clients);
    jobs_tick(&daemon->jobs);
    caches_tick(&daemon->caches);
    gpu_process_tick(&daemon->gpu, jobs_may_need_gpu_worker(&daemon->jobs));
    staging_pool_expire(&daemon->staging_pool, now);
    folders_expire(&daemon->folders, now);
    metrics_tick(&daemon->node.metrics, now);
}

bool daemon_in_flight(const struct daemon *daemon) {
    return jobs_in_flight(&daemon->jobs) || caches_in_flight(&daemon->caches) ||
           !TAILQ_EMPTY(&daemon->clients.queries);
}

static bool has_jobs_caches_or_worker(const struct daemon *daemon) {
    return !TAILQ_EMPTY(&daemon->jobs.all) || !TAILQ_EMPTY(&daemon->caches.all) ||
           daemon->gpu.running;
}

bool daemon_at_rest(const struct daemon *daemon) {
    return !daemon->node.options.embedded && !daemon->node.stopping &&
           TAILQ_EMPTY(&daemon->clients.all) && TAILQ_EMPTY(&daemon->clients.queries) &&
           !has_jobs_caches_or_worker(daemon) && TAILQ_EMPTY(&daemon->folders.all) &&
           !daemon->staging_pool.held && !listeners_paused(&daemon->listeners);
}

void daemon_stop(struct daemon *daemon) {
    daemon->node.stopping = true;
    listeners_close(&daemon->listeners);
    jobs_stop(&daemon->jobs);
    caches_stop(&daemon->caches);
}

bool daemon_wind_down(struct daemon *daemon) {
    clients_close(&daemon->clients);
    jobs_tick(&daemon->jobs);
    caches_close(&daemon->caches);
    gpu_process_stop(&daemon->gpu);
    staging_pool_expire(&daemon->staging_pool, UINT64_MAX);
    folders_expire(&daemon->folders, UINT64_MAX);
    if (has_jobs_caches_or_worker(daemon) || !gateway_stop(&daemon->gateway) ||
        !peers_stop(&daemon->peers) || !metrics_endpoint_stop(daemon->metrics_endpoint) ||
        !workers_idle(daemon->node.workers))
        return false;
    jobs_close(&daemon->jobs);
    workers_close(daemon->node.workers);
    return true;
}
