#include "daemon/job/save_trigger.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/net/step_page.h"

static bool has_snapshots(const struct job *job) {
    return job_cache(job) && job_cache(job)->root.options.memory;
}

static void finish(struct job *job, struct waiter *waiter, const char *path,
                   const struct error *err) {
    if (waiter->then_flush && !err && has_snapshots(job))
        cache_flush(job_cache(job), waiter);
    else
        waiter_answer(&job->node->waiters, waiter, waiter->step, path, err);
}

static bool is_counting(const struct job *job) {
    const struct trainer *trainer;
    TAILQ_FOREACH(trainer, &job->trainers, link)
        if (trainer->step_page)
            return true;
    return false;
}

static bool is_active(const struct job *job) {
    return !TAILQ_EMPTY(&job->trainers) || member_open_rounds(&job->member) || job_cache(job);
}

/* Finds the job that a request means, or else replies with an error and returns NULL. A script may
 * have several jobs of one name, such as an extra job for what a rank loads by itself. */
static struct job *choose_job(struct jobs *jobs, const char *name,
                              bool (*preferred)(const struct job *), struct reply_callback reply) {
    struct job *job, *best = NULL;
    bool tie = false;
    TAILQ_FOREACH(job, &jobs->all, in_jobs) {
        if (!is_active(job) || (*name && strcmp(name, job->member.job.name) != 0))
            continue;
        int order = best ? COMPARE(preferred(job), preferred(best)) : 1;
        if (order >= 0)
            tie = order == 0 && (tie || preferred(job) ||
                                 strcmp(job->member.job.name, best->member.job.name) != 0);
        if (order > 0)
            best = job;
    }
    struct error err;
    if (tie)
        error_format(&err, -EINVAL, 0,
                     "several jobs are running here; name one (--job), after giving each its own "
                     "DCPD_JOB");
    else if (!best)
        error_format(&err, -ENOENT, 0, "no job %s%sis running here; `dcpctl status` lists the jobs",
                     show_text(span_of(name)).text, *name ? " " : "");
    else
        return best;
    reply_send(reply, 0, NULL, &err);
    return NULL;
}

void save_trigger_save_job(struct job *job, const Dcpd__SaveRequest *request,
                           struct reply_callback reply) {
    if (member_is_broken(&job->member)) {
        reply_send(reply, 0, NULL, &job->member.broken);
        return;
    }
    struct waiter *waiter = waiter_add(&job->node->waiters, job, reply);
    if (!waiter)
        return;
    waiter->until_durable = request->wait;
    waiter->stop = request->stop;
    Pb__SaveWanted wanted = PB__SAVE_WANTED__INIT;
    wanted.stop = request->stop;
    member_send(&job->member, REPORT(0, SAVE_WANTED, save_wanted, &wanted));
}

void save_trigger_save(struct jobs *jobs, const Dcpd__SaveRequest *request,
                       struct reply_callback reply) {
    struct job *job = choose_job(jobs, request->job, is_counting, reply);
    if (job)
        save_trigger_save_job(job, request, reply);
}

/* The job's last save from `first` to `last` that has no outcome yet, or NULL. */
static const struct member_round *last_open_save(const struct job *job, uint64_t first,
                                                 uint64_t last) {
    const struct member_round *each, *found = NULL;
    ROUNDS_FOREACH(each, job)
        if (member_round_is_open_save(each) && each->sequence >= first && each->sequence <= last &&
            (!found || each->sequence > found->sequence))
            found = each;
    return found;
}

static bool has_unsaved(const struct job *job) {
    return last_open_save(job, 0, UINT64_MAX) || has_snapshots(job);
}

static bool is_meant(const char *name, const char *asked) {
    return !*asked || strcmp(name, asked) == 0;
}

/* The snapshots that an ended job has left, unless a running job of that name has something to
 * flush. A cache that still needs a flush comes first. */
static struct snapshot_cache *choose_orphan(const struct jobs *jobs, const char *name) {
    const struct job *job;
    TAILQ_FOREACH(job, &jobs->all, in_jobs)
        if (is_meant(job->member.job.name, name) && has_unsaved(job))
            return NULL;
    struct snapshot_cache *cache, *best = NULL;
    TAILQ_FOREACH(cache, &jobs->caches->all, link)
        if (is_meant(cache->owner.name, name) && !TAILQ_EMPTY(&cache->policy.snapshots) &&
            (!best || !cache_policy_has_unflushed(&best->policy)))
            best = cache;
    return best;
}

void save_trigger_flush(struct jobs *jobs, const Dcpd__FlushRequest *request,
                        struct reply_callback reply) {
    struct snapshot_cache *orphan = choose_orphan(jobs, request->job);
    struct job *job = orphan ? NULL : choose_job(jobs, request->job, has_unsaved, reply);
    struct waiter *waiter = orphan || job ? waiter_add(&jobs->node->waiters, job, reply) : NULL;
    if (!waiter)
        return;
    if (orphan) {
        cache_flush(orphan, waiter);
        return;
    }
    const struct member_round *last = last_open_save(job, 0, UINT64_MAX);
    waiter->then_flush = true;
    waiter->waiting = FOR_ROUNDS;
    if (last)
        waiter->last_round = last->sequence;
    else
        finish(job, waiter, job->counters.last_durable, NULL);
}

static void fail_uncalled(struct job *job, const struct error *cause) {
    struct waiter *waiter, *next;
    WAITERS_FOREACH(waiter, &job->node->waiters, job, next)
        if (waiter->waiting != FOR_ROUNDS)
            finish(job, waiter, NULL, cause);
}

void save_trigger_set_step_page(struct trainer *trainer, int descriptor) {
    if (trainer->step_page) {
        struct error cause;
        error_format(&cause, -ECANCELED, 0, "rank %u stopped training before the step to be saved",
                     trainer->rank);
        atomic_store(&trainer->step_page->held, 0);
        munmap(trainer->step_page, sizeof *trainer->step_page);
        trainer->step_page = NULL;
        fail_uncalled(trainer->job, &cause);
    }
    if (descriptor < 0)
        return;
    struct stat status;
    int seals = fcntl(descriptor, F_GET_SEALS);
    /* Unless it is sealed, the trainer could kill the daemon with SIGBUS. */
    if (seals >= 0 && (seals & F_SEAL_SHRINK) && fstat(descriptor, &status) == 0 &&
        (size_t)status.st_size >= sizeof(struct step_page)) {
        void *page =
            mmap(NULL, sizeof(struct step_page), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
        trainer->step_page = page == MAP_FAILED ? NULL : page;
        trainer->generation++;
    }
    close(descriptor);
}

static int hold_rank(const struct trainer *trainer, Pb__StepsHeld *report, struct error *err) {
    struct step_page *step_page = trainer->step_page;
    if (!step_page)
        return error_set(err, -EINVAL,
                         "rank %u is not counting steps; that takes a Checkpointer or dcp_step(), "
                         "on the daemon's Unix socket",
                         trainer->rank);
    if (step_page->posted - step_page->taken >= STEP_TARGETS_MAX)
        return error_set(err, -EAGAIN, "rank %u has yet to make %d saves that were asked for",
                         trainer->rank, STEP_TARGETS_MAX);
    if (report->generation && report->generation != trainer->generation)
        return error_set(err, -EAGAIN, "the ranks are starting to count anew; ask again");
    report->generation = trainer->generation;
    atomic_store(&step_page->held, 1);
    int64_t step = atomic_load(&step_page->step);
    report->step = MAX(report->step, step);
    return 0;
}

static void hold_steps(struct job *job, const Pb__HoldSteps *order) {
    Pb__StepsHeld held = PB__STEPS_HELD__INIT;
    held.barrier = order->barrier;
    held.step = -1;
    struct error err = {0};
    const struct trainer *trainer;
    TAILQ_FOREACH(trainer, &job->trainers, link)
        if (hold_rank(trainer, &held, &err) < 0)
            break;
    Pb__Failure failure;
    held.failure = optional_failure(&err, &failure);
    job->holding_steps = true;
    member_send(&job->member, REPORT(0, STEPS_HELD, steps_held, &held));
}

/* Lets the ranks go on. Only a step page that was held gets the target, since a newer page counts
 * steps from another start. */
static void release(struct job *job, const struct step_target *target) {
    const struct trainer *trainer;
    TAILQ_FOREACH(trainer, &job->trainers, link) {
        struct step_page *step_page = trainer->step_page;
        if (!step_page || !step_page->held)
            continue;
        const struct step_target *last =
            &step_page->targets[(step_page->posted - 1) % STEP_TARGETS_MAX];
        if (target &&
            !(step_page->posted && last->step == target->step && last->stop >= target->stop)) {
            step_page->targets[step_page->posted % STEP_TARGETS_MAX] = *target;
            atomic_fetch_add(&step_page->posted, 1);
        }
        atomic_store(&step_page->held, 0);
    }
    job->holding_steps = false;
}

void save_trigger_fail(struct job *job, const struct error *cause) {
    release(job, NULL);
    fail_uncalled(job, cause);
}

static void receive_target(struct job *job, const Pb__Target *order) {
    struct error err;
    if (order->failure)
        error_from_message(order->failure, &err);
    release(job, order->failure ? NULL : &(struct step_target){order->step, order->stop});
    struct waiter *waiter, *next;
    WAITERS_FOREACH(waiter, &job->node->waiters, job, next) {
        /* A waiter that wants a stop has come too late for this target, and gets the next. */
        if (waiter->waiting != FOR_TARGET || (!order->failure && waiter->stop && !order->stop))
            continue;
        waiter->waiting = FOR_CALL;
        waiter->step = order->step;
        if (order->failure || !waiter->until_durable)
            finish(job, waiter, NULL, order->failure ? &err : NULL);
    }
}

void save_trigger_receive(struct job *job, const Pb__Order *order) {
    if (order->body_case == PB__ORDER__BODY_HOLD_STEPS)
        hold_steps(job, order->hold_steps);
    else
        receive_target(job, order->target);
}

void save_trigger_called(struct job *job, uint64_t sequence, int64_t step) {
    struct waiter *waiter, *next;
    WAITERS_FOREACH(waiter, &job->node->waiters, job, next) {
        if (waiter->waiting == FOR_CALL && waiter->step <= step) {
            waiter->waiting = FOR_ROUNDS;
            waiter->step = step;
            waiter->first_round = waiter->last_round = sequence;
        }
    }
}

void save_trigger_round_ended(const struct round *round) {
    const struct member_round *core = &round->core;
    struct job *job = round->job;
    struct waiter *waiter, *next;
    WAITERS_FOREACH(waiter, &job->node->waiters, job, next) {
        if (waiter->waiting != FOR_ROUNDS || core->sequence < waiter->first_round ||
            core->sequence > waiter->last_round ||
            (core->kind != KIND_UNKNOWN && core->kind != KIND_SAVE))
            continue;
        if (core->state.failed)
            finish(job, waiter, NULL, &core->error);
        else if (!last_open_save(job, waiter->first_round, waiter->last_round))
            finish(job, waiter, round->folder.store->path, NULL);
    }
}

static void pass_on_rank_requests(struct job *job) {
    uint32_t wanted = 0;
    const struct trainer *trainer;
    TAILQ_FOREACH(trainer, &job->trainers, link)
        wanted |= trainer->step_page ? step_page_unserved(trainer->step_page) : 0;
    if (!wanted || save_trigger_busy(job))
        return;
    Dcpd__SaveRequest request = DCPD__SAVE_REQUEST__INIT;
    request.stop = (wanted & REQUESTED_STOP) != 0;
    save_trigger_save_job(job, &request, (struct reply_callback){0});
}

void save_trigger_tick(struct job *job) {
    uint64_t now = now_ms();
    pass_on_rank_requests(job);
    struct waiter *waiter, *next;
    WAITERS_FOREACH(waiter, &job->node->waiters, job, next) {
        /* Rounds have deadlines of their own. */
        if (waiter->waiting == FOR_ROUNDS ? member_open_rounds(&job->member)
                                          : now < waiter->since_ms + job->member.job.timeout_ms)
            continue;
        struct error err;
        error_format(&err, -ETIMEDOUT, 0,
                     "the job did not save within %s; it still will if it reaches step %" PRId64,
                     show_duration(job->member.job.timeout_ms).text, waiter->step);
        finish(job, waiter, NULL, waiter->waiting == FOR_ROUNDS ? &job->counters.last_error : &err);
    }
}

bool save_trigger_busy(const struct job *job) {
    const struct waiter *waiter, *next;
    WAITERS_FOREACH(waiter, &job->node->waiters, job, next)
        if (waiter->waiting == FOR_TARGET)
            return true;
    return job->holding_steps;
}
