#include "daemon/server/status.h"

#include <unistd.h>

#include "daemon/gpu/link.h"
#include "daemon/peer/uplink.h"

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
    out->transport_bytes = (uint64_t *)job->transport_bytes;
    out->n_transport_bytes = TRANSPORTS;
    if (!job->coordinator)
        out->coordinator = to_binary(span_of(uplink_address(job->uplink)));
    out->last_durable = to_binary(span_of(job->last_durable ? job->last_durable : ""));
    out->last_error = to_binary(span_of(job->last_error.message));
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
    if (jobs && status.jobs) {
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
    free(jobs);
    free(status.jobs);
}
