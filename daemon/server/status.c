#include "daemon/server/status.h"

#include <unistd.h>

#include "daemon/gpu/link.h"
#include "daemon/peer/uplink.h"
#include "daemon/snapshot/vault.h"

static void describe(const struct job *job, Pb__Status__Job *out) {
    pb__status__job__init(out);
    out->name = to_binary(span_of(job->name));
    out->world_size = job->world_size;
    const struct trainer *trainer;
    TAILQ_FOREACH(trainer, &job->trainers, link)
        out->connected++;
    out->in_flight = job_in_flight(job);
    out->saves = job->saves;
    out->loads = job->loads;
    out->failures = job->failures;
    out->plans = job->plans;
    out->waits = job->waits;
    out->transport_bytes = (uint64_t *)job->transport_bytes;
    out->n_transport_bytes = TRANSPORTS;
    if (!job->coordinator)
        out->coordinator = to_binary(span_of(uplink_address(job->uplink)));
    out->last_durable = to_binary(span_of(job->last_durable ? job->last_durable : ""));
    out->last_error = to_binary(span_of(job->last_error.message));
}

/* Needs message_free(). NULL if memory runs out. */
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
    root.path = to_binary(span_of(vault->root.folder.path));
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

void status_report(const struct daemon *daemon,
                   void (*answer)(void *context, Pb__Status *status, const struct error *err),
                   void *context) {
    Pb__Status status = PB__STATUS__INIT;
    status.version = to_binary(span_of(DCPD_VERSION));
    status.pid = (uint32_t)getpid();
    status.memory_limit = daemon->images.limit;
    status.memory_held = daemon->images.held;
    status.memory_busy = daemon->images.busy;
    status.bytes_written = daemon->bytes_written;
    status.bytes_read = daemon->bytes_read;
    status.bytes_relayed = daemon->bytes_relayed;
    status.cuda_worker_pid = (uint32_t)gpu_link_pid(daemon);

    size_t count = 0;
    const struct job *job;
    TAILQ_FOREACH(job, &daemon->jobs, link)
        count++;
    Pb__Status__Job *jobs = new_array(count, sizeof *jobs);
    status.jobs = new_array(count, sizeof *status.jobs);
    VEC(Pb__Status__Root *) roots = {0};
    bool ok = jobs && status.jobs;
    const struct vault *vault;
    TAILQ_FOREACH(vault, &daemon->vaults, link)
        ok = ok && vec_push(&roots, NULL) && (*vec_last(&roots) = describe_root(vault));
    status.roots = roots.at;
    status.n_roots = roots.count;
    if (ok) {
        TAILQ_FOREACH(job, &daemon->jobs, link) {
            describe(job, status.jobs[status.n_jobs] = &jobs[status.n_jobs]);
            status.n_jobs++;
        }
        answer(context, &status, NULL);
    } else {
        struct error err;
        (void)error_memory(&err);
        answer(context, NULL, &err);
    }
    for (size_t i = 0; i < roots.count; i++)
        message_free(roots.at[i]);
    vec_free(&roots);
    free(jobs);
    free(status.jobs);
}
