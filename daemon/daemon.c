#include "daemon/daemon.h"

#include <stdio.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/base/memory.h"
#include "daemon/gpu/link.h"
#include "daemon/member/job.h"
#include "daemon/metrics/endpoint.h"
#include "daemon/peer/peers.h"
#include "daemon/server/gateway.h"
#include "daemon/server/listener.h"
#include "daemon/server/query.h"
#include "daemon/server/session.h"
#include "daemon/snapshot/vault.h"

static void forget_staging(void *daemon, uint64_t id) {
    sessions_forget(daemon, id);
    gpu_link_forget(daemon, id);
}

static void reclaim_buffers(void *daemon) {
    vaults_reclaim(daemon);
}

static bool has_process(const void *job, pid_t pid) {
    return job_has_process(job, pid);
}

/* The pages of a staging buffer count against the process that first touches them. */
static int64_t memory_to_spare_for(const void *owner) {
    const struct job *job = owner;
    const struct trainer *trainer = job ? TAILQ_FIRST(&job->trainers) : NULL;
    return memory_to_spare(trainer ? trainer->pid : 0);
}

int daemon_init(struct daemon *daemon, struct error *err) {
    static const struct staging_calls calls = {forget_staging, reclaim_buffers, has_process,
                                               memory_to_spare_for};
    daemon->id = random_u64();
    daemon->cpus = machine_cpus();
    /* Sixteen keep a device busy. Faster storage needs more, and cores for their checksums. */
    daemon->io_threads = daemon->options.io_threads
                             ? daemon->options.io_threads
                             : MIN(MAX(daemon->cpus / 2, 16), IO_THREADS_MAX);
    gethostname(daemon->node, sizeof daemon->node - 1);
    if (daemon->options.node)
        snprintf(daemon->node, sizeof daemon->node, "%s", daemon->options.node);
    TAILQ_INIT(&daemon->listeners);
    TAILQ_INIT(&daemon->sessions);
    TAILQ_INIT(&daemon->queries);
    TAILQ_INIT(&daemon->jobs);
    TAILQ_INIT(&daemon->vaults);
    TAILQ_INIT(&daemon->folders.all);
    int r = uv_loop_init(&daemon->loop);
    if (r < 0 || !(daemon->workers = workers_new(&daemon->loop)))
        return error_system(err, r < 0 ? r : -ENOMEM, "starting the event loop");
    staging_pool_init(&daemon->staging_pool, daemon->workers, daemon->options.memory, &calls,
                      daemon);
    return 0;
}

void daemon_tick(struct daemon *daemon) {
    uint64_t now = now_ms();
    listeners_tick(daemon);
    sessions_tick(daemon);
    queries_tick(daemon);
    jobs_tick(daemon);
    vaults_tick(daemon);
    gpu_link_tick(daemon, jobs_may_need_gpu_worker(daemon));
    staging_pool_expire(&daemon->staging_pool, now);
    folders_expire(&daemon->folders, now);
    tally_tick(&daemon->tally, now);
}

bool daemon_in_flight(const struct daemon *daemon) {
    return jobs_in_flight(daemon) || vaults_in_flight(daemon) || !TAILQ_EMPTY(&daemon->queries);
}

bool daemon_at_rest(const struct daemon *daemon) {
    return !daemon->options.embedded && !daemon->stopping && TAILQ_EMPTY(&daemon->sessions) &&
           TAILQ_EMPTY(&daemon->queries) && TAILQ_EMPTY(&daemon->jobs) &&
           TAILQ_EMPTY(&daemon->vaults) && TAILQ_EMPTY(&daemon->folders.all) &&
           !daemon->staging_pool.held && !daemon->gpu && !listeners_paused(daemon);
}

void daemon_stop(struct daemon *daemon) {
    daemon->stopping = true;
    listeners_close(daemon);
    jobs_stop(daemon);
    vaults_stop(daemon);
}

bool daemon_wind_down(struct daemon *daemon) {
    sessions_close(daemon);
    jobs_tick(daemon);
    vaults_close(daemon);
    gpu_link_stop(daemon);
    staging_pool_expire(&daemon->staging_pool, UINT64_MAX);
    folders_expire(&daemon->folders, UINT64_MAX);
    if (!TAILQ_EMPTY(&daemon->jobs) || !TAILQ_EMPTY(&daemon->vaults) || daemon->gpu ||
        !gateway_stop(daemon) || !peers_stop(daemon) || !endpoint_stop(daemon) ||
        !workers_idle(daemon->workers))
        return false;
    workers_close(daemon->workers);
    return true;
}

void daemon_free(struct daemon *daemon) {
    uv_loop_close(&daemon->loop);
    options_free(&daemon->options);
    tally_free(&daemon->tally);
}
