#include "daemon/member/steering.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/net/step_page.h"
#include "daemon/member/part.h"
#include "daemon/member/post.h"
#include "daemon/snapshot/vault.h"

struct waiter {
    struct asker asker;
    enum {
        FOR_TARGET, /* the coordinator is choosing the step */
        FOR_CALL,   /* of the save at `step` */
        FOR_PARTS,  /* up to `sequence` */
    } waiting;
    bool wait, stop, flush;
    int64_t step;
    uint64_t first, sequence, deadline_ms;
    TAILQ_ENTRY(waiter) link;
};

void asker_tell(struct asker asker, int64_t step, const char *path, const struct error *err) {
    Dcpd__SaveReply reply = DCPD__SAVE_REPLY__INIT;
    reply.step = step;
    reply.path = to_binary(span_of(path ? path : ""));
    if (asker.answer)
        asker.answer(asker.context, asker.request, &reply, err);
}

static bool has_snapshots(const struct job *job) {
    return job->vault && job->vault->root.options.memory;
}

static void finish(struct job *job, struct waiter *waiter, const char *path,
                   const struct error *err) {
    TAILQ_REMOVE(&job->waiters, waiter, link);
    if (waiter->flush && !err && has_snapshots(job))
        vault_flush(job->vault, waiter->asker);
    else
        asker_tell(waiter->asker, waiter->step, path, err);
    free(waiter);
}

static struct waiter *add_waiter(struct job *job, struct asker asker) {
    struct waiter *waiter = calloc(1, sizeof *waiter);
    if (!waiter) {
        struct error err;
        (void)error_memory(&err);
        asker_tell(asker, 0, NULL, &err);
        return NULL;
    }
    waiter->asker = asker;
    waiter->deadline_ms = now_ms() + job->timeout_ms;
    TAILQ_INSERT_TAIL(&job->waiters, waiter, link);
    return waiter;
}

static bool is_counting(const struct job *job) {
    const struct trainer *trainer;
    TAILQ_FOREACH(trainer, &job->trainers, link)
        if (trainer->step_page)
            return true;
    return false;
}

static bool is_active(const struct job *job) {
    return !TAILQ_EMPTY(&job->trainers) || job_in_flight(job) || job->vault;
}

/* A script may have several jobs of one name, such as one for what a rank reads by itself. */
static struct job *choose_job(struct daemon *daemon, const char *name,
                              bool (*preferred)(const struct job *), struct asker asker) {
    struct job *job, *best = NULL;
    bool tie = false;
    TAILQ_FOREACH(job, &daemon->jobs, link) {
        if (!is_active(job) || (*name && strcmp(name, job->name) != 0))
            continue;
        int order = best ? COMPARE(preferred(job), preferred(best)) : 1;
        if (order >= 0)
            tie = order == 0 && (tie || preferred(job) || strcmp(job->name, best->name) != 0);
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
    asker_tell(asker, 0, NULL, &err);
    return NULL;
}

void steering_save_job(struct job *job, const Dcpd__SaveRequest *request, struct asker asker) {
    if (job->broken_from != UINT64_MAX) {
        asker_tell(asker, 0, NULL, &job->broken);
        return;
    }
    struct waiter *waiter = add_waiter(job, asker);
    if (!waiter)
        return;
    waiter->wait = request->wait;
    waiter->stop = request->stop;
    Pb__Report report = PB__REPORT__INIT;
    report.kind = PB__REPORT__KIND__ASK;
    report.stop = request->stop;
    post_report(job, &report);
}

void steering_save(struct daemon *daemon, const Dcpd__SaveRequest *request, struct asker asker) {
    struct job *job = choose_job(daemon, request->job, is_counting, asker);
    if (job)
        steering_save_job(job, request, asker);
}

static bool is_open_save(const struct part *part) {
    return part->kind == &part_save && !part->ended;
}

static bool is_saving(const struct job *job) {
    const struct part *part;
    TAILQ_FOREACH(part, &job->parts, link)
        if (is_open_save(part))
            return true;
    return false;
}

static bool has_unsaved(const struct job *job) {
    return is_saving(job) || has_snapshots(job);
}

static bool is_meant(const char *name, const char *asked) {
    return !*asked || strcmp(name, asked) == 0;
}

/* What a job has left, unless one of that name has something to flush. One that still needs a flush
 * comes first. */
static struct vault *choose_orphan(const struct daemon *daemon, const char *name) {
    const struct job *job;
    TAILQ_FOREACH(job, &daemon->jobs, link)
        if (is_meant(job->name, name) && has_unsaved(job))
            return NULL;
    struct vault *vault, *best = NULL;
    TAILQ_FOREACH(vault, &daemon->vaults, link)
        if (is_meant(vault->tenant.name, name) && !TAILQ_EMPTY(&vault->shelf) &&
            (!best || !vault_has_unflushed(best)))
            best = vault;
    return best;
}

void steering_flush(struct daemon *daemon, const Dcpd__FlushRequest *request, struct asker asker) {
    struct vault *orphan = choose_orphan(daemon, request->job);
    if (orphan) {
        vault_flush(orphan, asker);
        return;
    }
    struct job *job = choose_job(daemon, request->job, has_unsaved, asker);
    struct waiter *waiter = job ? add_waiter(job, asker) : NULL;
    if (!waiter)
        return;
    waiter->flush = true;
    if (!is_saving(job)) {
        finish(job, waiter, job->last_durable, NULL);
        return;
    }
    waiter->waiting = FOR_PARTS;
    const struct part *part;
    TAILQ_FOREACH(part, &job->parts, link)
        if (is_open_save(part))
            waiter->sequence = MAX(waiter->sequence, part->sequence);
}

void steering_drop(struct daemon *daemon, const void *context) {
    struct job *job;
    struct waiter *waiter;
    TAILQ_FOREACH(job, &daemon->jobs, link)
        TAILQ_FOREACH(waiter, &job->waiters, link)
            if (waiter->asker.context == context)
                waiter->asker.answer = NULL;
}

static void fail_uncalled(struct job *job, const struct error *cause) {
    struct waiter *waiter, *next;
    TAILQ_FOREACH_SAFE(waiter, &job->waiters, link, next)
        if (waiter->waiting != FOR_PARTS)
            finish(job, waiter, NULL, cause);
}

void steering_set_step_page(struct trainer *trainer, int descriptor) {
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

static int hold_rank(const struct trainer *trainer, Pb__Report *report, struct error *err) {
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

static void hold(struct job *job, uint64_t number) {
    Pb__Report report = PB__REPORT__INIT;
    report.kind = PB__REPORT__KIND__HELD;
    report.sequence = number;
    report.step = -1;
    struct error err = {0};
    const struct trainer *trainer;
    TAILQ_FOREACH(trainer, &job->trainers, link)
        if (hold_rank(trainer, &report, &err) < 0)
            break;
    Pb__Failure failure = error_to_message(&err);
    report.failure = err.code ? &failure : NULL;
    job->holding = true;
    post_report(job, &report);
}

/* Only a step page that was held gets the target: one that is newer belongs to another count. */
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
    job->holding = false;
}

void steering_fail(struct job *job, const struct error *cause) {
    release(job, NULL);
    fail_uncalled(job, cause);
}

void steering_obey(struct job *job, const Pb__Order *order) {
    if (order->kind == PB__ORDER__KIND__HOLD) {
        hold(job, order->sequence);
        return;
    }
    struct error err;
    if (order->failure)
        error_from_message(order->failure, &err);
    release(job, order->failure ? NULL : &(struct step_target){order->step, order->stop});
    struct waiter *waiter, *next;
    TAILQ_FOREACH_SAFE(waiter, &job->waiters, link, next) {
        /* One that wants a stop has asked too late for this target, and gets the next. */
        if (waiter->waiting != FOR_TARGET || (!order->failure && waiter->stop && !order->stop))
            continue;
        waiter->waiting = FOR_CALL;
        waiter->step = order->step;
        if (order->failure || !waiter->wait)
            finish(job, waiter, NULL, order->failure ? &err : NULL);
    }
}

void steering_called(struct job *job, uint64_t sequence, int64_t step) {
    struct waiter *waiter;
    TAILQ_FOREACH(waiter, &job->waiters, link) {
        if (waiter->waiting == FOR_CALL && waiter->step <= step) {
            waiter->waiting = FOR_PARTS;
            waiter->step = step;
            waiter->first = waiter->sequence = sequence;
        }
    }
}

void steering_part_ended(const struct part *part) {
    struct job *job = part->job;
    struct waiter *waiter, *next;
    TAILQ_FOREACH_SAFE(waiter, &job->waiters, link, next) {
        if (waiter->waiting != FOR_PARTS || part->sequence < waiter->first ||
            part->sequence > waiter->sequence || (part->kind && part->kind != &part_save))
            continue;
        const struct part *open;
        TAILQ_FOREACH(open, &job->parts, link)
            if (is_open_save(open) && open->sequence >= waiter->first &&
                open->sequence <= waiter->sequence)
                break;
        if (part->failed || !open)
            finish(job, waiter, part->turn.store->path, part->failed ? &part->error : NULL);
    }
}

static void ask_for_ranks(struct job *job) {
    uint32_t wanted = 0;
    const struct trainer *trainer;
    TAILQ_FOREACH(trainer, &job->trainers, link)
        wanted |= trainer->step_page ? step_page_unserved(trainer->step_page) : 0;
    if (!wanted || steering_busy(job))
        return;
    Dcpd__SaveRequest request = DCPD__SAVE_REQUEST__INIT;
    request.stop = (wanted & REQUESTED_STOP) != 0;
    steering_save_job(job, &request, (struct asker){0});
}

void steering_tick(struct job *job, uint64_t now) {
    ask_for_ranks(job);
    struct waiter *waiter, *next;
    TAILQ_FOREACH_SAFE(waiter, &job->waiters, link, next) {
        /* Parts have deadlines of their own. */
        if (waiter->waiting == FOR_PARTS ? job_in_flight(job) : now < waiter->deadline_ms)
            continue;
        struct error err;
        error_format(&err, -ETIMEDOUT, 0,
                     "the job did not save within %s; it still will if it reaches step %" PRId64,
                     show_duration(job->timeout_ms).text, waiter->step);
        finish(job, waiter, NULL, waiter->waiting == FOR_PARTS ? &job->last_error : &err);
    }
}

bool steering_busy(const struct job *job) {
    const struct waiter *waiter;
    TAILQ_FOREACH(waiter, &job->waiters, link)
        if (waiter->waiting == FOR_TARGET)
            return true;
    return job->holding;
}
