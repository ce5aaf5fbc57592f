#include "daemon/server/status.h"

#include <limits.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/base/memory.h"
#include "daemon/coordinator/coordinator.h"
#include "daemon/gpu/link.h"
#include "daemon/peer/peers.h"
#include "daemon/peer/uplink.h"
#include "daemon/service/manager.h"
#include "daemon/snapshot/vault.h"

static Pb__Status__JobStatistics describe_job_statistics(const struct job *job) {
    const struct job_statistics *job_statistics =
        tally_job_statistics(&job->daemon->tally, job->name);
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
    struct member_summary own = {job->daemon->node, (uint32_t)job->ranks.count, false};
    bool ok = job->coordinator ? coordinator_list_members(job->coordinator, &known)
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

/* Needs message_free(). NULL if memory runs out. */
static Pb__Status__Job *describe_job(const struct job *job) {
    Pb__Status__Job out = PB__STATUS__JOB__INIT;
    Pb__Status__JobStatistics job_statistics = describe_job_statistics(job);
    out.name = to_binary(span_of(job->name));
    out.world_size = job->world_size;
    const struct trainer *trainer;
    TAILQ_FOREACH(trainer, &job->trainers, link)
        out.connected++;
    out.in_flight = job_in_flight(job);
    out.saves = job->saves;
    out.loads = job->loads;
    out.failures = job->failures;
    out.plans = job->plans;
    out.waits = job->waits;
    out.transport_bytes = (uint64_t *)job->transport_bytes;
    out.n_transport_bytes = TRANSPORTS;
    out.transport = to_binary(buffer_span(&job->transport));
    out.transport_reason = to_binary(buffer_span(&job->transport_reason));
    if (!job->coordinator)
        out.coordinator = to_binary(span_of(uplink_address(job->uplink)));
    out.last_durable = to_binary(span_of(job->last_durable ? job->last_durable : ""));
    out.last_error = to_binary(span_of(job->last_error.message));
    out.job_statistics = &job_statistics;
    return copy_with_members(job, out);
}

/* Likewise. */
static Pb__Status__Root *describe_root(const struct vault *vault) {
    Pb__Status__Root root = PB__STATUS__ROOT__INIT;
    VEC(int64_t) steps = {0};
    bool ok = true;
    const struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &vault->shelf, link) {
        ok &= snapshot->pending || vec_push(&steps, snapshot->step.step);
        for (size_t i = 0; i < snapshot->pieces.count; i++)
            if (snapshot->pieces.at[i]->record->rank < snapshot->world_size)
                root.bytes += snapshot->pieces.at[i]->size;
    }
    root.path = to_binary(span_of(vault->root.store->path));
    root.job = to_binary(span_of(vault->tenant.name));
    root.in_use = vault->job != NULL;
    root.snapshots = steps.at;
    root.n_snapshots = steps.count;
    root.replicated = vault->replicated.step;
    root.durable = vault->durable.step;
    root.taken = vault->taken;
    root.skipped = vault->skipped;
    root.bytes_replicated = vault->bytes_replicated;
    root.replication_ms = vault->replication_ms;
    root.flush_error =
        to_binary(span_of(vault->flush_error.code ? vault->flush_error.message : ""));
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

static Pb__Status__Setup describe_setup(const struct daemon *daemon) {
    Pb__Status__Setup setup = PB__STATUS__SETUP__INIT;
    setup.embedded = daemon->options.embedded;
    setup.managed = manager_present();
    setup.replaced = is_replaced();
    setup.open_files = limit_of(RLIMIT_NOFILE);
    setup.locked_memory = limit_of(RLIMIT_MEMLOCK);
    setup.machine_memory = machine_memory();
    setup.peer_protocol = PEER_PROTOCOL;
    if (daemon->options.settings.of[SET_PEER_LISTEN].count)
        setup.peer_listen =
            to_binary(span_of(daemon->options.settings.of[SET_PEER_LISTEN].at->text));
    setup.insecure_peers = daemon->options.insecure_peers;
    setup.certificate_expiry = peers_certificate_expiry(daemon);
    setup.time = (uint64_t)time(NULL);
    return setup;
}

void status_report(struct daemon *daemon, status_answer *answer, void *context) {
    Pb__Status status = PB__STATUS__INIT;
    Pb__Status__Setup setup = describe_setup(daemon);
    struct sample rates = tally_rates(&daemon->tally, now_ms());
    status.version = to_binary(span_of(DCPD_VERSION));
    status.node = to_binary(span_of(daemon->node));
    status.pid = (uint32_t)getpid();
    status.setup = &setup;
    status.memory_limit = daemon->staging_pool.budget;
    status.memory_held = daemon->staging_pool.held;
    status.memory_busy = daemon->staging_pool.busy;
    status.bytes_written = daemon->tally.bytes_written;
    status.bytes_read = daemon->tally.bytes_read;
    status.bytes_relayed = daemon->tally.bytes_relayed;
    status.write_rate = rates.written;
    status.read_rate = rates.read;
    status.cuda_worker_pid = (uint32_t)gpu_link_pid(daemon);

    VEC(Pb__Status__Job *) jobs = {0};
    VEC(Pb__Status__Root *) roots = {0};
    bool ok = true;
    const struct job *job;
    TAILQ_FOREACH(job, &daemon->jobs, link)
        ok = ok && vec_push(&jobs, NULL) && (*vec_last(&jobs) = describe_job(job));
    const struct vault *vault;
    TAILQ_FOREACH(vault, &daemon->vaults, link)
        ok = ok && vec_push(&roots, NULL) && (*vec_last(&roots) = describe_root(vault));
    status.jobs = jobs.at;
    status.n_jobs = jobs.count;
    status.roots = roots.at;
    status.n_roots = roots.count;
    struct error err;
    (void)error_memory(&err);
    answer(context, ok ? &status : NULL, ok ? NULL : &err);
    for (size_t i = 0; i < jobs.count; i++)
        message_free(jobs.at[i]);
    for (size_t i = 0; i < roots.count; i++)
        message_free(roots.at[i]);
    vec_free(&jobs);
    vec_free(&roots);
}
