#include "daemon/server/status.h"

#include <limits.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/base/memory.h"
#include "daemon/core/coordinator/coordinator.h"
#include "daemon/gpu/worker_process.h"
#include "daemon/rpc/peers.h"
#include "daemon/rpc/uplink.h"
#include "daemon/service/systemd.h"
#include "daemon/snapshot/cache.h"

static Pb__Status__JobStatistics describe_job_statistics(const struct job *job) {
    const struct job_statistics *job_statistics =
        metrics_job_statistics(&job->node->metrics, job->member.job.name);
    Pb__Status__JobStatistics out = PB__STATUS__JOB_STATISTICS__INIT;
    out.staged = job_statistics->staged;
    out.replicated = job_statistics->replicated;
    out.durable = job_statistics->durable;
    out.durable_age_ms = now_ms() - job_statistics->durable_ms;
    out.saved_bytes = job_statistics->saved_bytes;
    out.saved_us = job_statistics->saved_us;
    return out;
}

static Pb__Status__Job *copy_with_members(const struct job *job, Pb__Status__Job out) {
    vec_members known = {0};
    struct member_summary own = {job->node->name, (uint32_t)job->member.ranks.count, false};
    bool ok = job->link.coordinator ? coordinator_list_members(job->link.coordinator, &known)
                                    : vec_push(&known, own);
    Pb__Status__Member *members = new_array(known.count, sizeof *members);
    out.members = new_array(known.count, sizeof *out.members);
    ok = ok && members && out.members;
    for (size_t i = 0; ok && i < known.count; i++) {
        pb__status__member__init(out.members[out.n_members++] = &members[i]);
        members[i].node = to_binary(span_of(known.at[i].node));
        members[i].ranks = known.at[i].ranks;
        members[i].lost = known.at[i].lost;
    }
    Pb__Status__Job *copy = ok ? message_copy(&out) : NULL;
    free(members);
    free(out.members);
    vec_free(&known);
    return copy;
}

/* The caller frees the result with message_free(). Returns NULL if memory runs out. */
static Pb__Status__Job *describe_job(const struct job *job) {
    Pb__Status__Job out = PB__STATUS__JOB__INIT;
    Pb__Status__JobStatistics job_statistics = describe_job_statistics(job);
    out.name = to_binary(span_of(job->member.job.name));
    out.world_size = job->member.job.world_size;
    const struct trainer *trainer;
    TAILQ_FOREACH(trainer, &job->trainers, link)
        out.connected++;
    out.in_flight = member_open_rounds(&job->member);
    out.saves = job->counters.saves;
    out.loads = job->counters.loads;
    out.failures = job->counters.failures;
    out.plans = job->member.plan_count;
    out.waits = job->counters.waits;
    out.transport_bytes = (uint64_t *)job->counters.transport_bytes;
    out.n_transport_bytes = TRANSPORTS;
    out.transport = to_binary(buffer_span(&job->counters.transport));
    out.transport_reason = to_binary(buffer_span(&job->counters.transport_reason));
    if (!job->link.coordinator)
        out.coordinator = to_binary(span_of(uplink_address(job->link.uplink)));
    out.last_durable =
        to_binary(span_of(job->counters.last_durable ? job->counters.last_durable : ""));
    out.last_error = to_binary(span_of(job->counters.last_error.message));
    out.job_statistics = &job_statistics;
    return copy_with_members(job, out);
}

/* The caller frees the result with message_free(). Returns NULL if memory runs out. */
static Pb__Status__Root *describe_root(const struct snapshot_cache *cache) {
    Pb__Status__Root root = PB__STATUS__ROOT__INIT;
    VEC(int64_t) steps = {0};
    bool ok = true;
    const struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &cache->policy.snapshots, link) {
        ok &= snapshot->pending || vec_push(&steps, snapshot->step.step);
        for (size_t i = 0; i < snapshot->buffers.count; i++)
            if (snapshot->buffers.at[i]->record->rank < snapshot->world_size)
                root.bytes += snapshot->buffers.at[i]->size;
    }
    root.path = to_binary(span_of(cache->root.store->path));
    root.job = to_binary(span_of(cache->owner.name));
    root.in_use = cache->policy.member != NULL;
    root.snapshots = steps.at;
    root.n_snapshots = steps.count;
    root.replicated = cache->policy.replicated.step;
    root.durable = cache->policy.durable.step;
    root.taken = cache->counters.taken;
    root.skipped = cache->counters.skipped;
    root.bytes_replicated = cache->counters.bytes_replicated;
    root.replication_ms = cache->counters.replication_ms;
    root.flush_error =
        to_binary(span_of(cache->policy.flush_error.code ? cache->policy.flush_error.message : ""));
    Pb__Status__Root *copy = ok ? message_copy(&root) : NULL;
    vec_free(&steps);
    return copy;
}

static bool is_replaced(void) {
    char path[PATH_MAX];
    ssize_t size = readlink("/proc/self/exe", path, sizeof path);
    return size > 0 && span_ends_with((struct span){(uint8_t *)path, (size_t)size}, " (deleted)");
}

static uint64_t limit_of(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : 0;
}

static Pb__Status__Setup describe_setup(const struct jobs *jobs) {
    Pb__Status__Setup setup = PB__STATUS__SETUP__INIT;
    setup.embedded = jobs->node->options.embedded;
    setup.managed = systemd_present();
    setup.replaced = is_replaced();
    setup.open_files = limit_of(RLIMIT_NOFILE);
    setup.locked_memory = limit_of(RLIMIT_MEMLOCK);
    setup.machine_memory = machine_memory();

    if (jobs->node->options.settings.of[SET_PEER_LISTEN].count)
        setup.peer_listen =
            to_binary(span_of(jobs->node->options.settings.of[SET_PEER_LISTEN].at->text));
    setup.insecure_peers = jobs->node->options.insecure_peers;
    setup.certificate_expiry = peers_certificate_expiry(jobs->peers);
    setup.time = (uint64_t)time(NULL);
    return setup;
}

void status_report(struct jobs *jobs, status_answer *answer, void *context) {
    Pb__Status status = PB__STATUS__INIT;
    Pb__Status__Setup setup = describe_setup(jobs);
    struct sample rates = metrics_rates(&jobs->node->metrics, now_ms());
    status.version = to_binary(span_of(DCPD_VERSION));
    status.node = to_binary(span_of(jobs->node->name));
    status.pid = (uint32_t)getpid();
    status.setup = &setup;
    status.memory_limit = jobs->staging_pool->budget;
    status.memory_held = jobs->staging_pool->held;
    status.memory_busy = jobs->staging_pool->busy;
    status.bytes_written = jobs->node->metrics.bytes_written;
    status.bytes_read = jobs->node->metrics.bytes_read;
    status.bytes_relayed = jobs->node->metrics.bytes_relayed;
    status.write_rate = rates.written;
    status.read_rate = rates.read;
    status.cuda_worker_pid = (uint32_t)gpu_process_pid(jobs->gpu);

    VEC(Pb__Status__Job *) described_jobs = {0};
    VEC(Pb__Status__Root *) roots = {0};
    bool ok = true;
    const struct job *job;
    TAILQ_FOREACH(job, &jobs->all, in_jobs)
        ok = ok && vec_push(&described_jobs, NULL) &&
             (*vec_last(&described_jobs) = describe_job(job));
    const struct snapshot_cache *cache;
    TAILQ_FOREACH(cache, &jobs->caches->all, link)
        ok = ok && vec_push(&roots, NULL) && (*vec_last(&roots) = describe_root(cache));
    status.jobs = described_jobs.at;
    status.n_jobs = described_jobs.count;
    status.roots = roots.at;
    status.n_roots = roots.count;
    struct error err;
    (void)error_memory(&err);
    answer(context, ok ? &status : NULL, ok ? NULL : &err);
    for (size_t i = 0; i < described_jobs.count; i++)
        message_free(described_jobs.at[i]);
    for (size_t i = 0; i < roots.count; i++)
        message_free(roots.at[i]);
    vec_free(&described_jobs);
    vec_free(&roots);
}
