#include "daemon/member/job.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/base/closer.h"
#include "common/base/machine.h"
#include "daemon/member/frozen_files.h"
#include "daemon/member/node_plan.h"
#include "daemon/member/part.h"
#include "daemon/member/post.h"
#include "daemon/member/steering.h"
#include "daemon/service/log.h"
#include "daemon/snapshot/vault.h"

void trainer_answer(struct trainer *trainer, uint64_t request, Pb__Outcome *outcome,
                    const struct error *err) {
    Pb__Failure failure;
    if (err) {
        failure = error_to_message(err);
        outcome->result_case = PB__OUTCOME__RESULT_FAILURE;
        outcome->failure = &failure;
    }
    channel_send(trainer->copier.channel, FROM_DAEMON(request, OUTCOME, outcome, outcome), -1);
    *outcome = (Pb__Outcome)PB__OUTCOME__INIT;
    trainer->waiting--;
}

static void job_free(struct job *job) {
    struct error cause;
    error_format(&cause, -ECANCELED, 0, "the job has ended");
    steering_fail(job, &cause);
    struct part *part, *next;
    TAILQ_FOREACH_SAFE(part, &job->parts, link, next)
        part_free(part);
    TAILQ_REMOVE(&job->daemon->jobs, job, link);
    staging_pool_disown(&job->daemon->staging_pool, job, IDLE_BUFFERS_MS);
    post_close(job);
    node_layout_free(job->layout);
    node_plan_unref(job->plan);
    vec_free(&job->ranks);
    vec_free(&job->probed);
    buffer_free(&job->attempt);
    buffer_free(&job->warnings);
    free(job->name);
    frozen_files_forget(job);
    free(job->last_durable);
    buffer_free(&job->transport);
    buffer_free(&job->transport_reason);
    free(job);
}

static void report_left(struct job *job, uint64_t sequence, const struct error *cause) {
    Pb__Failure failure = error_to_message(cause);
    Pb__Report report = PB__REPORT__INIT;
    report.kind = PB__REPORT__KIND__LEFT;
    report.sequence = sequence;
    report.failure = &failure;
    report.rejoining = job->interrupted;
    post_report(job, &report);
}

static void interrupt(struct job *job, const struct error *cause) {
    uint64_t from = UINT64_MAX - 1;
    const struct trainer *trainer;
    TAILQ_FOREACH(trainer, &job->trainers, link)
        from = MIN(from, trainer->next_sequence);
    job->interrupted = true;
    report_left(job, from, cause);
}

void jobs_stop(struct daemon *daemon) {
    struct error cause;
    error_format(&cause, -ESHUTDOWN, 0, "dcpd is shutting down");
    struct job *job;
    TAILQ_FOREACH(job, &daemon->jobs, link)
        if (job->broken_from == UINT64_MAX && !job->bereft)
            interrupt(job, &cause);
}

bool job_is_named(const struct job *job, struct span name, struct span attempt) {
    return span_equal(span_of(job->name), name) && span_equal(buffer_span(&job->attempt), attempt);
}

bool job_has_process(const struct job *job, pid_t pid) {
    const struct trainer *trainer;
    TAILQ_FOREACH(trainer, &job->trainers, link)
        if (trainer->pid == pid)
            return true;
    return false;
}

static bool has_seated(const struct job *job, uint32_t rank) {
    for (size_t i = 0; i < job->ranks.count; i++)
        if (job->ranks.at[i] == rank)
            return true;
    return false;
}

static int find_or_add(struct daemon *daemon, const Pb__Hello *hello, struct job **out,
                       struct error *err) {
    struct shown name = show_text(from_binary(hello->job));
    TAILQ_FOREACH(*out, &daemon->jobs, link) {
        if ((*out)->interrupted || (!hello->rejoining && job_is_superseded(*out)) ||
            !job_is_named(*out, span_of(name.text), from_binary(hello->attempt)))
            continue;
        /* A launcher may have reused the attempt of a rank that is still trying to rejoin. */
        bool back = hello->rejoining && has_seated(*out, hello->rank);
        if (!back && (*out)->rejoined == (hello->rejoining != NULL))
            return 0;
        if (!back)
            continue;
        error_format(err, -ECONNRESET, 0, "rank %u has lost its connection", hello->rank);
        interrupt(*out, err);
    }
    struct job *job = malloc(sizeof *job);
    if (!job)
        return error_memory(err);
    *job = (struct job){.daemon = daemon,
                        .name = strdup(name.text),
                        .attempt_repeats = hello->attempt_repeats,
                        .world_size = hello->world_size,
                        .timeout_ms = hello->timeout_ms,
                        .silence_ms = MAX(hello->silence_ms, 4 * (uint64_t)HEARTBEAT_MS),
                        .rejoined = hello->rejoining != NULL,
                        .waiting_since_ms = now_ms(),
                        .id = random_u64() | 1,
                        .broken_from = UINT64_MAX};
    if (job->rejoined)
        error_from_message(hello->rejoining, &job->interruption);
    buffer_add(&job->attempt, hello->attempt.data, hello->attempt.len);
    TAILQ_INIT(&job->trainers);
    TAILQ_INIT(&job->parts);
    TAILQ_INIT(&job->waiters);
    TAILQ_INSERT_TAIL(&daemon->jobs, job, link);
    int r = job->name && !job->attempt.failed ? post_open(job, hello, err) : error_memory(err);
    if (r < 0)
        job_free(job);
    else
        *out = job;
    return r;
}

int job_seat(struct daemon *daemon, struct trainer *trainer, const Pb__Hello *hello,
             struct buffer *ticket, struct error *err) {
    if (hello->rank >= hello->world_size || hello->world_size > MAX_RANKS)
        return error_set(err, -EINVAL, "rank %u of %u is impossible; a job has 1 to %d ranks",
                         hello->rank, hello->world_size, MAX_RANKS);
    struct job *job = NULL;
    int r = find_or_add(daemon, hello, &job, err);
    if (r < 0)
        return r;
    if (job->world_size != hello->world_size)
        return error_set(err, -EINVAL, "rank %u says that job %s has %u ranks, but others say %u",
                         hello->rank, job->name, hello->world_size, job->world_size);
    if (has_seated(job, hello->rank))
        return error_set(err, -EEXIST,
                         "rank %u of job %s has connected before; give each launch a new "
                         "attempt",
                         hello->rank, job->name);
    if (hello->rank == 0 && (r = post_host(job, hello, ticket, err)) < 0)
        return r;
    if (!vec_push(&job->ranks, hello->rank))
        return error_memory(err);
    trainer->job = job;
    trainer->rank = hello->rank;
    trainer->next_sequence = hello->first_sequence;
    TAILQ_INSERT_TAIL(&job->trainers, trainer, link);
    log_about(LOG_INFO, (struct subject){job->name, -1, hello->rank},
              "rank %u of %u (pid %d) has %s", hello->rank, job->world_size, trainer->pid,
              job->rejoined ? "come back" : "connected");

    Pb__Report report = PB__REPORT__INIT;
    report.kind = PB__REPORT__KIND__SEATED;
    report.ranks = &trainer->rank;
    report.n_ranks = 1;
    report.sequence = hello->first_sequence;
    report.rejoining = job->rejoined;
    post_report(job, &report);
    return 0;
}

void job_leave(struct trainer *trainer) {
    struct job *job = trainer->job;
    struct error cause;
    error_format(&cause, -ECONNRESET, 0, "rank %u (pid %d) has exited or disconnected",
                 trainer->rank, trainer->pid);
    if (job) {
        steering_set_step_page(trainer, -1);
        TAILQ_REMOVE(&job->trainers, trainer, link);
        job->bereft = true;
        /* Ranks that are still starting up should learn why they cannot save. */
        job->linger_until_ms = now_ms() + job->timeout_ms;
        struct part *part;
        TAILQ_FOREACH(part, &job->parts, link)
            part_drop_trainer(part, trainer, &cause);
        /* The others have been told of an interruption, and of its true cause. */
        if (!job->interrupted)
            report_left(job, trainer->next_sequence, &cause);
    }
    copier_lose(&trainer->copier, &cause);
}

static struct part *find_part(const struct job *job, uint64_t sequence) {
    struct part *part;
    TAILQ_FOREACH(part, &job->parts, link)
        if (part->sequence == sequence)
            break;
    return part;
}

/* A rank that calls for a round that gave up on it is either late or has skipped that call. Only
 * another path shows that it has skipped; with the same one it could mix two steps' states. */
static uint64_t catch_up(const struct job *job, const Pb__Call *call, uint64_t sequence) {
    for (const struct part *part; call->folder && (part = find_part(job, sequence)); sequence++)
        if (!part->missed_path.count ||
            span_equal(buffer_span(&part->missed_path), from_binary(call->folder->path)))
            break;
    return sequence;
}

void job_call(struct trainer *trainer, Pb__ToDaemon *message, int descriptor,
              struct shared_layout *layout, const struct error *refusal) {
    struct job *job = trainer->job;
    uint64_t sequence =
        catch_up(job, message->call, MAX(message->call->sequence, trainer->next_sequence));
    trainer->next_sequence = sequence + 1;
    if (message->call->requested)
        steering_called(job, sequence, message->call->step);
    struct part *part = find_part(job, sequence);
    if (!part)
        part = part_new(job, sequence);
    if (part) {
        part_add_call(part, trainer, message, descriptor, layout, refusal);
        return;
    }
    struct error err;
    (void)error_memory(&err);
    Pb__Outcome outcome = PB__OUTCOME__INIT;
    outcome.sequence = sequence;
    trainer_answer(trainer, message->request, &outcome, &err);
    message_free(message);
    close_in_background(descriptor);
}

void job_attach(struct trainer *trainer, struct attachments attachments) {
    part_attach(find_part(trainer->job, trainer->next_sequence - 1), trainer, attachments);
}

void job_cancel(struct trainer *trainer, uint64_t request, const struct error *cause) {
    struct part *part;
    TAILQ_FOREACH(part, &trainer->job->parts, link)
        part_cancel_call(part, trainer, request, cause);
}

void job_confirm(struct trainer *trainer, uint64_t request) {
    struct part *part;
    TAILQ_FOREACH(part, &trainer->job->parts, link)
        if (part_confirm_call(part, trainer, request))
            return;
}

static void job_break(struct job *job, uint64_t from, const struct error *cause) {
    if (from >= job->broken_from)
        return;
    job->broken_from = from;
    job->broken = *cause;
    struct part *part;
    TAILQ_FOREACH(part, &job->parts, link)
        if (part->sequence >= from)
            part_fail(part, cause);
}

void job_abandon(struct job *job, bool rejoin, const struct error *cause) {
    job->interrupted |= rejoin && job->broken_from == UINT64_MAX;
    job->abandoned = true;
    job->broken_from = 0;
    job->broken = *cause;
    steering_fail(job, cause);
    struct part *part, *next;
    TAILQ_FOREACH_SAFE(part, &job->parts, link, next) {
        part_fail(part, cause);
        part_advance(part);
    }
}

/* Taken even if its round has failed here, since the coordinator will not send it again. */
static int adopt_plan(struct job *job, const Pb__PlanPart *message, struct error *err) {
    node_plan_unref(job->plan);
    job->plan = NULL;
    job->plans++;
    int r = job->layout ? node_plan_build(job->layout, message, &job->plan, err)
                        : error_set(err, -EBADMSG, "the coordinator sent a plan out of turn");
    if (r < 0) {
        /* Sending the layout anew gets the plan sent anew. */
        node_layout_free(job->layout);
        job->layout = NULL;
    }
    return r;
}

void job_obey(struct job *job, const Pb__Order *order) {
    struct error err;
    struct part *part, *next;
    if (job->abandoned)
        return;
    if (job->vault)
        vault_obey(job->vault, order);
    else if (order->kind == PB__ORDER__KIND__FLUSH)
        post_report(job, &(Pb__Report){PROTOBUF_C_MESSAGE_INIT(&pb__report__descriptor),
                                       .kind = PB__REPORT__KIND__FLUSHED});
    if (order->kind >= PB__ORDER__KIND__KEEP && order->kind != PB__ORDER__KIND__BEGUN)
        return;
    if (order->kind == PB__ORDER__KIND__COMPLETE) {
        job->complete = true;
        job->first_sequence = order->sequence;
        TAILQ_FOREACH_SAFE(part, &job->parts, link, next)
            part_advance(part);
        return;
    }
    if (order->kind == PB__ORDER__KIND__HOLD || order->kind == PB__ORDER__KIND__TARGET) {
        steering_obey(job, order);
        return;
    }
    if (order->kind == PB__ORDER__KIND__BROKEN) {
        error_from_message(order->failure, &err);
        job->interrupted |= order->rejoin;
        job_break(job, order->sequence, &err);
        if (job->vault)
            vault_advance(job->vault);
        return;
    }
    part = find_part(job, order->sequence);
    if (!part && order->failure)
        part = part_new(job, order->sequence);
    if (order->plan && adopt_plan(job, order->plan, &err) < 0 && part)
        part_fail(part, &err);
    if (part)
        part_obey(part, order);
}

void job_warn(struct job *job, enum job_warning kind, const char *format, ...) {
    if (job->warned & kind)
        return;
    job->warned |= kind;
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    buffer_add(&job->warnings, text, strlen(text) + 1);
    log_about(LOG_WARNING, about_job(job->name), "%s", text);
}

unsigned job_in_flight(const struct job *job) {
    unsigned count = 0;
    const struct part *part;
    TAILQ_FOREACH(part, &job->parts, link)
        count += !part->retired;
    return count;
}

bool jobs_may_need_gpu_worker(const struct daemon *daemon) {
    const struct job *job;
    const struct trainer *trainer;
    TAILQ_FOREACH(job, &daemon->jobs, link)
        TAILQ_FOREACH(trainer, &job->trainers, link)
            if (!trainer->needs_no_gpu_worker)
                return true;
    return false;
}

bool jobs_in_flight(const struct daemon *daemon) {
    const struct job *job;
    TAILQ_FOREACH(job, &daemon->jobs, link)
        if (job_in_flight(job) || post_busy(job))
            return true;
    return false;
}

/* A call does not wait for a daemon to come back as long as it would for a slow rank. */
static void limit_rejoining(struct job *job, uint64_t now) {
    if (!job->rejoined || job->complete || job->abandoned || !job_in_flight(job))
        job->waiting_since_ms = now;
    uint64_t patience_ms = rejoin_timeout_ms(job->silence_ms);
    if (now - job->waiting_since_ms < patience_ms)
        return;
    struct error cause;
    error_format(&cause, job->interruption.code, 0,
                 "%s; not all ranks were back within %s, so see to their daemon or restart the job",
                 job->interruption.message, show_duration(patience_ms).text);
    post_give_up(job, &cause);
}

void jobs_tick(struct daemon *daemon) {
    uint64_t now = now_ms();
    struct job *job, *next_job;
    TAILQ_FOREACH_SAFE(job, &daemon->jobs, link, next_job) {
        struct part *part, *next;
        TAILQ_FOREACH_SAFE(part, &job->parts, link, next)
            part_tick(part, now);
        if (!TAILQ_EMPTY(&job->trainers))
            tally_note_use(&daemon->tally, job->name);
        limit_rejoining(job, now);
        post_tick(job);
        steering_tick(job, now);
        if (TAILQ_EMPTY(&job->trainers) && !job_in_flight(job) && !post_busy(job) && !job->vault &&
            (job->complete || job->abandoned || job->interrupted || !job->coordinator ||
             daemon->stopping || now >= job->linger_until_ms))
            job_free(job);
    }
}
