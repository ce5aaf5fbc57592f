#include "daemon/job/job.h"

#include "common/base/machine.h"
#include "daemon/job/calls.h"
#include "daemon/job/coordinator_host.h"
#include "daemon/job/frozen_files.h"
#include "daemon/job/member_host.h"
#include "daemon/job/save_trigger.h"
#include "daemon/job/streams.h"
#include "daemon/service/log.h"

static void before_waiting(uv_prepare_t *handle) {
    rounds_poll_woken(CONTAINER_OF(handle, struct jobs, before_waiting));
}

void jobs_init(struct jobs *jobs) {
    TAILQ_INIT(&jobs->all);
    TAILQ_INIT(&jobs->woken);
    uv_prepare_init(&jobs->node->loop, &jobs->before_waiting);
    uv_prepare_start(&jobs->before_waiting, before_waiting);
}

void jobs_close(struct jobs *jobs) {
    uv_close((uv_handle_t *)&jobs->before_waiting, NULL);
}

void trainer_answer(struct trainer *trainer, uint64_t request, Pb__Outcome outcome,
                    const struct error *err) {
    Pb__Failure failure;
    if (err) {
        failure = error_to_message(err);
        outcome.result_case = PB__OUTCOME__RESULT_FAILURE;
        outcome.failure = &failure;
    }
    channel_send(trainer->process.channel, FROM_DAEMON(request, OUTCOME, outcome, &outcome), -1);
    trainer->open_requests--;
}

static void job_free(struct job *job) {
    save_trigger_fail(job, &(struct error){-ECANCELED, "the job has ended"});
    TAILQ_REMOVE(&job->jobs->all, job, in_jobs);
    staging_pool_disown(job->jobs->staging_pool, &job->member, IDLE_BUFFERS_MS);
    link_close(&job->link);
    member_free(&job->member);
    frozen_files_forget(job);
    vec_free(&job->probed_devices);
    free(job->counters.last_durable);
    buffer_free(&job->counters.transport);
    buffer_free(&job->counters.transport_reason);
    free(job);
}

/* Each order is carried out in full before the next is read. */
static void on_order(struct job_link *link, const Pb__Order *order) {
    member_receive(link->member, order);
    rounds_poll_woken(job_of(link->member)->jobs);
}

static void on_coordinator_lost(struct job_link *link, bool rejoin, const struct error *cause) {
    save_trigger_fail(job_of(link->member), cause);
    member_lose_coordinator(link->member, rejoin, cause);
}

static int job_new(struct jobs *jobs, const char *name, const Pb__Hello *hello, struct job **out,
                   struct error *err) {
    static const struct link_calls calls = {on_order, on_coordinator_lost, &job_coordinator_host};
    struct job *job = malloc(sizeof *job);
    if (!job)
        return error_memory(err);
    *job = (struct job){.jobs = jobs, .node = jobs->node};
    struct job_settings settings = {.name = strdup(name),
                                    .attempt_repeats = hello->attempt_repeats,
                                    .world_size = hello->world_size,
                                    .timeout_ms = hello->timeout_ms,
                                    .silence_ms =
                                        MAX(hello->silence_ms, 4 * (uint64_t)HEARTBEAT_MS)};
    buffer_add(&settings.attempt, hello->attempt.data, hello->attempt.len);
    struct error interruption = optional_error(hello->rejoining);
    member_init(&job->member, &job_member_host, settings, hello->rejoining ? &interruption : NULL);
    job->member.stopping = jobs->node->stopping;
    link_init(&job->link, jobs->peers, &job->member, &calls);
    TAILQ_INIT(&job->trainers);
    TAILQ_INSERT_TAIL(&jobs->all, job, in_jobs);
    int r = settings.name && !settings.attempt.failed ? link_open(&job->link, hello, err)
                                                      : error_memory(err);
    if (r < 0)
        job_free(job);
    else
        *out = job;
    return r;
}

static int find_or_add(struct jobs *jobs, const Pb__Hello *hello, struct job **out,
                       struct error *err) {
    struct shown name = show_text(from_binary(hello->job));
    bool rejoins = hello->rejoining;
    TAILQ_FOREACH(*out, &jobs->all, in_jobs) {
        struct member *member = &(*out)->member;
        if (member->interrupted || (!rejoins && member_is_superseded(member)) ||
            !member_is_named(member, span_of(name.text), from_binary(hello->attempt)))
            continue;
        if (rejoins && member_find_rank(member, hello->rank)) {
            error_format(err, -ECONNRESET, 0, "rank %u has lost its connection", hello->rank);
            member_interrupt(member, err);
        } else if (member->rejoined == rejoins) {
            /* Otherwise a launcher has reused the attempt of a rank that is trying to rejoin. */
            return 0;
        }
    }
    return job_new(jobs, name.text, hello, out, err);
}

int job_add_trainer(struct jobs *jobs, struct trainer *trainer, const Pb__Hello *hello,
                    struct buffer *ticket, struct error *err) {
    if (hello->rank >= hello->world_size || hello->world_size > MAX_RANKS)
        return error_set(err, -EINVAL, "rank %u of %u is impossible; a job has 1 to %d ranks",
                         hello->rank, hello->world_size, MAX_RANKS);
    struct job *job = NULL;
    int r = find_or_add(jobs, hello, &job, err);
    if (r < 0)
        return r;
    const struct job_settings *settings = &job->member.job;
    if (settings->world_size != hello->world_size)
        return error_set(err, -EINVAL, "rank %u says that job %s has %u ranks, but others say %u",
                         hello->rank, settings->name, hello->world_size, settings->world_size);
    if (member_find_rank(&job->member, hello->rank))
        return error_set(err, -EEXIST,
                         "rank %u of job %s has connected before; give each launch a new attempt",
                         hello->rank, settings->name);
    if (hello->rank == 0 && (r = link_coordinate(&job->link, hello, ticket, err)) < 0)
        return r;
    if (!member_add_rank(&job->member, hello->rank, hello->first_sequence))
        return error_memory(err);
    trainer->job = job;
    trainer->rank = hello->rank;
    TAILQ_INSERT_TAIL(&job->trainers, trainer, link);
    log_about(LOG_INFO, (struct subject){settings->name, -1, hello->rank},
              "rank %u of %u (pid %d) has %s", hello->rank, settings->world_size, trainer->pid,
              job->member.rejoined ? "come back" : "connected");
    return 0;
}

void job_remove_trainer(struct trainer *trainer) {
    struct job *job = trainer->job;
    struct error cause;
    error_format(&cause, -ECONNRESET, 0, "rank %u (pid %d) has exited or disconnected",
                 trainer->rank, trainer->pid);
    if (job) {
        save_trigger_set_step_page(trainer, -1);
        TAILQ_REMOVE(&job->trainers, trainer, link);
        /* Ranks that are still starting up should learn why they cannot save. */
        job->linger_until_ms = now_ms() + job->member.job.timeout_ms;
        calls_drop_trainer(trainer, &cause);
        member_remove_rank(&job->member, trainer->rank, &cause);
    }
    copy_process_lose(&trainer->process, &cause);
}

void jobs_stop(struct jobs *jobs) {
    struct job *job;
    TAILQ_FOREACH(job, &jobs->all, in_jobs)
        member_stop(&job->member);
}

bool job_has_process(const struct job *job, pid_t pid) {
    const struct trainer *trainer;
    TAILQ_FOREACH(trainer, &job->trainers, link)
        if (trainer->pid == pid)
            return true;
    return false;
}

bool jobs_may_need_gpu_worker(const struct jobs *jobs) {
    const struct job *job;
    const struct trainer *trainer;
    TAILQ_FOREACH(job, &jobs->all, in_jobs)
        TAILQ_FOREACH(trainer, &job->trainers, link)
            if (!trainer->needs_no_gpu_worker)
                return true;
    return false;
}

static bool is_in_flight(const struct job *job) {
    return member_open_rounds(&job->member) || link_busy(&job->link);
}

bool jobs_in_flight(const struct jobs *jobs) {
    const struct job *job;
    TAILQ_FOREACH(job, &jobs->all, in_jobs)
        if (is_in_flight(job))
            return true;
    return false;
}

static bool needs_coordinator(const struct job *job) {
    return member_open_rounds(&job->member) || save_trigger_busy(job) ||
           (job_cache(job) && cache_awaits_coordinator(job_cache(job)));
}

static bool is_over(const struct job *job, uint64_t now) {
    const struct member *member = &job->member;
    bool expects_ranks = job->link.coordinator && !member->all_connected &&
                         !member->coordinator_lost && !member->interrupted && !member->stopping &&
                         now < job->linger_until_ms;
    return !member->connected_ranks && !expects_ranks && !is_in_flight(job) && !member->cache;
}

static void job_tick(struct job *job) {
    struct error err;
    if (job->member.connected_ranks)
        metrics_note_use(&job->node->metrics, job->member.job.name);
    if (member_tick(&job->member, &err) < 0)
        link_give_up(&job->link, &err);
    streams_tell_progress(job);
    link_tick(&job->link, needs_coordinator(job));
    rounds_poll_woken(job->jobs);
    save_trigger_tick(job);
}

void jobs_tick(struct jobs *jobs) {
    struct job *job, *next;
    TAILQ_FOREACH_SAFE(job, &jobs->all, in_jobs, next) {
        job_tick(job);
        if (is_over(job, now_ms()))
            job_free(job);
    }
}
