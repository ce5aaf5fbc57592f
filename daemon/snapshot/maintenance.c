#include "daemon/snapshot/maintenance.h"

#include <inttypes.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/net/frame.h"
#include "common/repo/retention.h"
#include "daemon/core/member/snapshot_list.h"
#include "daemon/runtime/warnings.h"
#include "daemon/service/log.h"
#include "daemon/snapshot/flush.h"

/* What is known of the root. A worker has a copy, so that the loop can go on using its own. */
struct root_state {
    struct root_lease lease;
    bool retention_ran; /* at least once under this lease */
    bool prepared;      /* `lineage` is right for the next snapshot */
    struct lineage lineage;
};

struct maintenance {
    struct snapshot_cache *cache;
    struct root_state state;
    int64_t committed; /* the newest step that this job has made durable, or -1 */
    bool needs_cleanup, retention_queued;

    TAILQ_HEAD(, root_task) tasks;
    struct root_task retention_task, flush;
    /* A flush is answered only after retention has run once more. The flush may have made a
     * checkpoint obsolete, and a checkpoint that was being read at the last run may be free now. */
    enum {
        FLUSH_NONE,
        FLUSH_WRITING,
        FLUSH_ENDED,
        FLUSH_RETENTION
    } flush_phase;

    /* The task that is under way. */
    struct work work;
    struct root_task *task;
    struct root_state task_state;
    struct lease_request lease_request;
    struct flush flush_job;
    struct retention retention;
    vec_u64 busy_steps;

    /* The heartbeat or the release that is under way, beside any task. */
    struct work lease_work;
    bool lease_working, marked_closing;
    uint64_t heartbeat_due_ms;
    struct {
        struct root_state state;
        bool mark_closing;
        bool lease_lost, lineage_outdated;
    } heartbeat;
};

static void start_next_task(struct maintenance *maintenance);

static void submit(struct maintenance *maintenance, struct work *work, void (*run)(struct work *),
                   void (*done)(struct work *)) {
    *work = (struct work){.run = run, .done = done};
    maintenance->cache->users++;
    work_submit(maintenance->cache->node->workers, work);
}

static void forget_lease(struct maintenance *maintenance) {
    maintenance->state = (struct root_state){.lineage.base = NO_STEP};
    maintenance->committed = -1;
    maintenance->needs_cleanup = true;
}

const struct root_lease *maintenance_lease(const struct maintenance *maintenance) {
    return maintenance->state.lease.generation ? &maintenance->state.lease : NULL;
}

/* ---- The tasks, on a worker ---- */

static int find_base(const struct root *root, struct root_state *state, struct root_task *task) {
    int r = 0;
    if (root->options.memory && !state->lineage.root)
        r = root_create_id(root->store, &state->lineage.root, &task->error);
    if (r == 0 && root->options.memory)
        r = root_scan(root->store, &task->steps, &task->error);
    struct stored_step base = steps_newest(&task->steps, task->call->step);
    state->lineage.base = (struct step_id){base.step, base.id};
    state->prepared = r == 0;
    return r;
}

/* This makes room before the first save, as after `keep` was lowered for a full disk. A failure
 * shows again when retention runs after that save. */
static void apply_retention_at_start(struct maintenance *maintenance, int64_t up_to) {
    struct retention retention = maintenance->retention;
    struct error ignored;
    retention.up_to = up_to;
    retention.at_start = true;
    retention_apply(&maintenance->task_state.lease, &retention, &ignored);
    maintenance->task_state.retention_ran = true;
}

static int adopt(struct maintenance *maintenance, struct root_task *task) {
    const struct root *root = &maintenance->cache->root;
    const Pb__RootCall *call = task->call;
    struct root_state *state = &maintenance->task_state;
    struct error *err = &task->error;
    if (!state->lease.generation)
        return call->roll_back ? root_set_aside(root->store, call->step, err) : 0;
    int r = lease_check(&state->lease, err);
    /* Nodes that are not in this job may hold snapshots of the history that the job is abandoning.
     * Removing the root's id makes those outdated. */
    if (r == 0 && !call->snapshot.len && state->lineage.root &&
        (r = root_remove_id(root->store, err)) == 0)
        state->lineage.root = 0;
    for (size_t i = 0; r == 0 && i < call->n_damaged; i++) {
        struct step_id damaged = step_from_message(call->damaged[i]);
        r = root_mark_damaged(root->store, damaged.step, damaged.id, err);
    }
    if (r == 0 && call->roll_back)
        r = root_set_aside(root->store, call->step, err);
    if (r < 0)
        return r;
    apply_retention_at_start(maintenance, call->step);
    return find_base(root, state, task);
}

static void run_task(struct work *work) {
    struct maintenance *maintenance = CONTAINER_OF(work, struct maintenance, work);
    const struct root *root = &maintenance->cache->root;
    struct root_task *task = maintenance->task;
    struct root_state *state = &maintenance->task_state;
    if (task->kind == TASK_RETENTION) {
        retention_apply(&state->lease, &maintenance->retention, &task->error);
        return;
    }
    if (root_read_id(root->store, &task->root_id, &task->error) < 0)
        return;
    state->lineage.root = task->root_id;
    switch (task->kind) {
    case TASK_PREPARE:
        if (root->options.keep && !state->retention_ran)
            apply_retention_at_start(maintenance, task->call->step - 1);
        find_base(root, state, task);
        break;
    case TASK_SCAN:
        root_scan(root->store, &task->steps, &task->error);
        break;
    case TASK_ADOPT:
        adopt(maintenance, task);
        break;
    case TASK_FLUSH:
        maintenance->flush_job.root_id = task->root_id;
        maintenance->flush_job.lease = &state->lease;
        flush_run(&maintenance->flush_job, &task->error);
        break;
    default:
        break;
    }
}

static void run_acquire(struct work *work) {
    struct maintenance *maintenance = CONTAINER_OF(work, struct maintenance, work);
    struct root_lease *lease = &maintenance->task_state.lease;
    lease->holder = (struct lease_holder){machine_pid_space(), (uint32_t)getpid(),
                                          maintenance->cache->node->id};
    lease_acquire(lease, &maintenance->lease_request, &maintenance->task->error);
}

/* ---- The queue of tasks, on the loop ---- */

static void end_task(struct maintenance *maintenance) {
    struct snapshot_cache *cache = maintenance->cache;
    vec_free(&maintenance->busy_steps);
    cache->progress_ms = now_ms();
    maintenance->task->done(maintenance->task);
    maintenance->task = NULL;
    start_next_task(maintenance);
    cache_policy_advance(&cache->policy);
    cache->caches->changed(cache->caches->context);
}

static void task_ran(struct work *work) {
    struct maintenance *maintenance = CONTAINER_OF(work, struct maintenance, work);
    struct root_state *state = &maintenance->state;
    const struct root_state *result = &maintenance->task_state;
    const struct root_task *task = maintenance->task;
    maintenance->cache->users--;
    if (task->error.code == -ENOLCK || state->lease.generation != result->lease.generation) {
        forget_lease(maintenance);
    } else if (task->kind == TASK_PREPARE || task->kind == TASK_ADOPT) {
        *state = *result;
    } else {
        /* The other tasks do not look for the base, and a commit may have moved it meanwhile. */
        state->prepared &= result->lineage.root == state->lineage.root;
        state->lineage.root = result->lineage.root;
    }
    if (task->kind == TASK_ADOPT)
        maintenance->committed = -1;
    end_task(maintenance);
}

/* Returns false if memory runs out. */
static bool prepare_retention(struct maintenance *maintenance) {
    const Pb__RootOptions *options = &maintenance->cache->root.options;
    maintenance->retention = (struct retention){.up_to = maintenance->committed,
                                                .keep = options->keep,
                                                .keep_every = options->keep_every,
                                                .busy = &maintenance->busy_steps};
    const struct member *member = maintenance->cache->policy.member;
    return !member || member_list_saving_steps(member, &maintenance->busy_steps);
}

static void submit_task(struct maintenance *maintenance) {
    maintenance->task_state = maintenance->state;
    bool ready = prepare_retention(maintenance);
    if (!ready)
        (void)error_memory(&maintenance->task->error);
    submit(maintenance, &maintenance->work, ready ? run_task : NULL, task_ran);
}

static void acquire_ran(struct work *work) {
    struct maintenance *maintenance = CONTAINER_OF(work, struct maintenance, work);
    struct root_task *task = maintenance->task;
    int code = task->error.code;
    maintenance->cache->users--;
    if (!code) {
        maintenance->state.lease = maintenance->task_state.lease;
        maintenance->marked_closing = maintenance->lease_request.closing;
    }
    /* A root that this user cannot write can still be resumed from. */
    bool resumes = task->kind != TASK_PREPARE && task->kind != TASK_FLUSH;
    if (!code || (resumes && (code == -EROFS || code == -EACCES))) {
        task->error.code = 0;
        submit_task(maintenance);
        return;
    }
    /* Another node's flush has done the work. */
    if (task->kind == TASK_FLUSH && task->cancelled)
        task->error.code = 0;
    end_task(maintenance);
}

static void submit_acquire(struct maintenance *maintenance) {
    const struct snapshot_cache *cache = maintenance->cache;
    const struct snapshot *newest = snapshots_newest(&cache->policy);
    bool survives_job = maintenance->task->kind == TASK_FLUSH && newest;
    maintenance->task_state.lease = (struct root_lease){.root = cache->root.store};
    maintenance->lease_request =
        (struct lease_request){.silence_ms = cache->owner.silence_ms,
                               .timeout_ms = cache->owner.timeout_ms,
                               .lost_daemon = survives_job ? newest->step.id.daemon : 0,
                               .closing = !cache_policy_is_live(&cache->policy),
                               .cancelled = &maintenance->task->cancelled};
    submit(maintenance, &maintenance->work, run_acquire, acquire_ran);
}

static void retention_done(struct root_task *task) {
    struct maintenance *maintenance = CONTAINER_OF(task, struct maintenance, retention_task);
    struct snapshot_cache *cache = maintenance->cache;
    struct member *member = cache->policy.member;
    if (task->error.code &&
        !(member && warn_once(member, WARNING_OF_RETENTION, "an old checkpoint stays: %s",
                              task->error.message)))
        log_about(LOG_WARNING, about_job(cache->owner.name), "an old checkpoint stays: %s",
                  task->error.message);
    if (maintenance->flush_phase != FLUSH_RETENTION)
        return;
    maintenance->flush_phase = FLUSH_NONE;
    cache_policy_flush_ended(&cache->policy, maintenance->flush_job.durable,
                             &maintenance->flush.error);
}

static void queue_retention(struct maintenance *maintenance) {
    if (!maintenance->retention_queued)
        TAILQ_INSERT_TAIL(&maintenance->tasks, &maintenance->retention_task, link);
    maintenance->retention_queued = true;
}

/* Returns whether retention has anything to do. */
static bool dequeue_retention(struct maintenance *maintenance) {
    maintenance->retention_queued = false;
    maintenance->retention_task.error.code = 0;
    if (maintenance->flush_phase == FLUSH_ENDED)
        maintenance->flush_phase = FLUSH_RETENTION;
    if (!maintenance_lease(maintenance) || maintenance->committed < 0 ||
        !(maintenance->cache->root.options.keep || maintenance->needs_cleanup))
        return false;
    maintenance->needs_cleanup = false;
    return true;
}

static void start_next_task(struct maintenance *maintenance) {
    for (struct root_task *task; !maintenance->task && (task = TAILQ_FIRST(&maintenance->tasks));) {
        TAILQ_REMOVE(&maintenance->tasks, task, link);
        if (task == &maintenance->retention_task && !dequeue_retention(maintenance)) {
            retention_done(task);
            continue;
        }
        maintenance->task = task;
        if (maintenance_lease(maintenance))
            submit_task(maintenance);
        else
            submit_acquire(maintenance);
    }
}

struct maintenance *maintenance_new(struct snapshot_cache *cache) {
    struct maintenance *maintenance = calloc(1, sizeof *maintenance);
    if (!maintenance)
        return NULL;
    maintenance->cache = cache;
    maintenance->retention_task = (struct root_task){TASK_RETENTION, .done = retention_done};
    forget_lease(maintenance);
    TAILQ_INIT(&maintenance->tasks);
    return maintenance;
}

void maintenance_free(struct maintenance *maintenance) {
    free(maintenance);
}

void maintenance_queue(struct maintenance *maintenance, struct root_task *task) {
    TAILQ_INSERT_TAIL(&maintenance->tasks, task, link);
    start_next_task(maintenance);
}

bool maintenance_ready(const struct maintenance *maintenance) {
    return maintenance->state.prepared;
}

struct lineage maintenance_lineage(const struct maintenance *maintenance) {
    return maintenance->state.lineage;
}

static void flushed(struct root_task *task) {
    struct maintenance *maintenance = CONTAINER_OF(task, struct maintenance, flush);
    struct snapshot_cache *cache = maintenance->cache;
    struct flush *flush = &maintenance->flush_job;
    cache->node->metrics.failures[OP_FLUSH] += task->error.code != 0;
    if (task->error.code)
        log_about(LOG_ERR, about_job(cache->owner.name), "the flush to %s failed: %s",
                  cache->root.store->path, task->error.message);
    if (flush->outdated && !cache->policy.member)
        snapshots_clear(&cache->policy);
    if (flush->written)
        log_about(LOG_INFO, about_step(cache->owner.name, flush->durable.step),
                  "flushed step %" PRId64 " to %s", flush->durable.step, cache->root.store->path);
    message_free(flush->servers);
    maintenance->flush_phase = FLUSH_ENDED;
    queue_retention(maintenance);
}

void maintenance_flush(struct maintenance *maintenance, int64_t step) {
    struct snapshot_cache *cache = maintenance->cache;
    if (maintenance->flush_phase != FLUSH_NONE)
        return;
    maintenance->flush_job = (struct flush){.cache = cache, .up_to = step, .durable = NO_STEP};
    maintenance->flush = (struct root_task){TASK_FLUSH, .done = flushed};
    const struct snapshot *newest = snapshots_newest(&cache->policy);
    if (newest ? !newest->durable : cache->root.options.memory && cache->servers) {
        maintenance->flush_job.servers = cache->servers ? message_copy(cache->servers) : NULL;
        maintenance->flush_phase = FLUSH_WRITING;
        TAILQ_INSERT_TAIL(&maintenance->tasks, &maintenance->flush, link);
    } else {
        flushed(&maintenance->flush);
    }
    start_next_task(maintenance);
}

void maintenance_note_durable(struct maintenance *maintenance, struct step_id durable) {
    if (!maintenance_lease(maintenance))
        return;
    maintenance->committed = MAX(maintenance->committed, durable.step);
    if (durable.step >= maintenance->state.lineage.base.step)
        maintenance->state.lineage.base = durable;
}

void maintenance_note_saved(struct maintenance *maintenance, bool needs_cleanup) {
    maintenance->needs_cleanup |= needs_cleanup;
    queue_retention(maintenance);
    start_next_task(maintenance);
}

bool maintenance_is_deleting(const struct maintenance *maintenance) {
    return maintenance->retention_queued || maintenance->task == &maintenance->retention_task;
}

/* ---- The heartbeat and the release ---- */

/* Whether the root's id or the base has changed on storage behind the job's back. */
static bool is_outdated(const struct root *root, const struct lineage *lineage) {
    uint64_t id;
    struct error ignored;
    if (root_read_id(root->store, &id, &ignored) == 0 && id != lineage->root)
        return true;
    if (lineage->base.step < 0)
        return false;
    struct stored_step base = root_look(root->store, lineage->base.step);
    return base.kind != STEP_UNREADABLE && !checkpoint_id_equal(base.id, lineage->base.id);
}

static void run_heartbeat(struct work *work) {
    struct maintenance *maintenance = CONTAINER_OF(work, struct maintenance, lease_work);
    const struct root *root = &maintenance->cache->root;
    const struct root_state *state = &maintenance->heartbeat.state;
    maintenance->heartbeat.lease_lost = lease_send_heartbeat(&state->lease) == -ENOLCK;
    if (maintenance->heartbeat.lease_lost)
        return;
    if (maintenance->heartbeat.mark_closing)
        lease_mark_closing(&state->lease);
    else if (root->options.memory && state->prepared)
        maintenance->heartbeat.lineage_outdated = is_outdated(root, &state->lineage);
}

static void lease_work_ran(struct work *work) {
    struct maintenance *maintenance = CONTAINER_OF(work, struct maintenance, lease_work);
    const struct root_state *checked = &maintenance->heartbeat.state;
    struct root_state *state = &maintenance->state;
    maintenance->lease_working = false;
    maintenance->cache->users--;
    if (maintenance->heartbeat.lease_lost && checked->lease.generation == state->lease.generation)
        forget_lease(maintenance);
    /* With a wrong lineage every later snapshot would be outdated, so the next save finds the base
     * again. */
    if (maintenance->heartbeat.lineage_outdated &&
        step_is(checked->lineage.base, state->lineage.base))
        state->prepared = false;
    cache_policy_advance(&maintenance->cache->policy);
}

static void submit_lease_work(struct maintenance *maintenance, void (*run)(struct work *)) {
    maintenance->lease_working = true;
    maintenance->heartbeat.state = maintenance->state;
    maintenance->heartbeat.lease_lost = maintenance->heartbeat.lineage_outdated = false;
    submit(maintenance, &maintenance->lease_work, run, lease_work_ran);
}

void maintenance_renew_lease(struct maintenance *maintenance, uint64_t now) {
    const struct snapshot_cache *cache = maintenance->cache;
    if (maintenance->task == &maintenance->flush && !cache->policy.member &&
        !cache_policy_has_unflushed(&cache->policy))
        maintenance->flush.cancelled = true;
    bool mark_closing = !maintenance->marked_closing && !cache_policy_is_live(&cache->policy);
    if (!maintenance_lease(maintenance) || maintenance->lease_working ||
        (now < maintenance->heartbeat_due_ms && !mark_closing))
        return;
    maintenance->heartbeat_due_ms = now + LEASE_HEARTBEAT_MS - HEARTBEAT_MS / 2;
    maintenance->heartbeat.mark_closing = mark_closing;
    maintenance->marked_closing |= mark_closing;
    submit_lease_work(maintenance, run_heartbeat);
}

bool maintenance_idle(const struct maintenance *maintenance) {
    return !maintenance->task && !maintenance->lease_working && TAILQ_EMPTY(&maintenance->tasks);
}

static void run_release(struct work *work) {
    lease_release(&CONTAINER_OF(work, struct maintenance, lease_work)->heartbeat.state.lease);
}

bool maintenance_release(struct maintenance *maintenance) {
    bool held = maintenance_lease(maintenance);
    if (held)
        submit_lease_work(maintenance, run_release);
    forget_lease(maintenance);
    return held;
}
