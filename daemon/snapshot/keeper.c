#include "daemon/snapshot/keeper.h"

#include <inttypes.h>

#include "common/storage/retention.h"
#include "daemon/member/rooted.h"
#include "daemon/service/log.h"
#include "daemon/snapshot/flush.h"
#include "daemon/snapshot/shelf.h"

/* What is known of the root. A work has a copy, so that the loop can go on using its own. */
struct knowledge {
    bool locked, based;
    int lock; /* or -1 */
    struct label label;
};

struct keeper {
    struct vault *vault;
    struct knowledge known;
    int64_t committed; /* the newest step that this job has made durable, or -1 */
    bool untidy, sweep_queued;

    TAILQ_HEAD(, chore) chores;
    struct chore sweep, flush;
    /* A flush is answered after one more sweep: it may have made a checkpoint obsolete, and what
     * was being read at the last sweep may be free now. */
    enum {
        FLUSH_NONE,
        FLUSH_WRITING,
        FLUSH_ENDED,
        FLUSH_SWEEPING
    } flush_phase;

    /* Of the chore that is under way. */
    struct work work;
    struct chore *chore;
    struct knowledge learnt;
    struct flush flush_job;
    struct retention retention;
    vec_u64 busy;

    struct work beat;
    bool beating;
    uint64_t beat_ms;
    struct knowledge checked;
    bool outdated; /* the beat has found storage changed behind the job's back */
};

static void proceed(struct keeper *keeper);
static void swept(struct chore *chore);

struct keeper *keeper_new(struct vault *vault) {
    struct keeper *keeper = calloc(1, sizeof *keeper);
    if (keeper) {
        keeper->vault = vault;
        keeper->sweep = (struct chore){CHORE_SWEEP, .done = swept, .context = keeper};
        keeper_unlock(keeper);
        TAILQ_INIT(&keeper->chores);
    }
    return keeper;
}

static void unlock(const struct folder *root, struct knowledge *knowledge) {
    if (knowledge->locked && knowledge->lock >= 0)
        root->storage->close(knowledge->lock);
    *knowledge = (struct knowledge){.lock = -1, .label.base = NO_STEP};
}

void keeper_unlock(struct keeper *keeper) {
    unlock(&keeper->vault->root.folder, &keeper->known);
    keeper->committed = -1;
    keeper->untidy = true;
}

void keeper_free(struct keeper *keeper) {
    if (keeper)
        keeper_unlock(keeper);
    free(keeper);
}

static int take_lock(const struct vault *vault, struct knowledge *knowledge, struct chore *chore) {
    const struct root *root = &vault->root;
    int r = root_read_id(&root->folder, &chore->root_id, &chore->error);
    /* The file that is locked has been deleted. */
    if (r == 0 && knowledge->label.root && !chore->root_id)
        unlock(&root->folder, knowledge);
    if (r == 0 && !knowledge->locked) {
        r = root_lock(&root->folder, root->file_mode, vault->tenant.timeout_ms, &chore->cancelled,
                      &knowledge->lock, &chore->error);
        knowledge->locked = r == 0;
        if (r == 0)
            r = root_read_id(&root->folder, &chore->root_id, &chore->error);
    }
    knowledge->label.root = chore->root_id;
    return r;
}

static int find_base(const struct vault *vault, struct knowledge *knowledge, struct chore *chore) {
    const struct root *root = &vault->root;
    int r = 0;
    if (root->options.memory && !knowledge->label.root)
        r = root_renew_id(&root->folder, knowledge->lock, &knowledge->label.root, &chore->error);
    if (r == 0 && root->options.memory)
        r = root_scan(&root->folder, &chore->steps, &chore->error);
    struct stored_step base = steps_newest(&chore->steps, chore->step);
    knowledge->label.base = (struct step_id){base.step, base.id};
    knowledge->based = r == 0;
    return r;
}

static void adopt(const struct vault *vault, struct knowledge *knowledge, struct chore *chore) {
    const struct folder *root = &vault->root.folder;
    struct error ignored;
    int r = 0;
    /* Nodes that are not in this job may hold snapshots of the path that it is leaving. */
    if (!chore->from_memory && knowledge->label.root && knowledge->lock >= 0)
        r = root_renew_id(root, knowledge->lock, &knowledge->label.root, &chore->error);
    if (r == 0 && chore->roll_back)
        r = root_set_aside(root, chore->step, &chore->error);
    if (r == 0 && knowledge->lock >= 0)
        retention_apply(root, &(struct retention){.below = INT64_MAX, .at_start = true}, &ignored);
    if (r == 0)
        find_base(vault, knowledge, chore);
}

static void run_chore(struct work *work) {
    struct keeper *keeper = CONTAINER_OF(work, struct keeper, work);
    const struct vault *vault = keeper->vault;
    struct chore *chore = keeper->chore;
    if (take_lock(vault, &keeper->learnt, chore) < 0)
        return;
    switch (chore->kind) {
    case CHORE_LOCK:
        find_base(vault, &keeper->learnt, chore);
        break;
    case CHORE_SCAN:
        root_scan(&vault->root.folder, &chore->steps, &chore->error);
        break;
    case CHORE_ADOPT:
        adopt(vault, &keeper->learnt, chore);
        break;
    case CHORE_SWEEP:
        retention_apply(&vault->root.folder, &keeper->retention, &chore->error);
        break;
    case CHORE_FLUSH:
        keeper->flush_job.root_id = chore->root_id;
        flush_run(&keeper->flush_job, &chore->error);
        break;
    }
}

static void chore_done(struct work *work) {
    struct keeper *keeper = CONTAINER_OF(work, struct keeper, work);
    struct vault *vault = keeper->vault;
    struct chore *chore = keeper->chore;
    /* The others do not look for the base, and a commit may have moved it meanwhile. */
    if (chore->kind != CHORE_LOCK && chore->kind != CHORE_ADOPT) {
        keeper->learnt.label.base = keeper->known.label.base;
        keeper->learnt.based =
            keeper->known.based && keeper->learnt.label.root == keeper->known.label.root;
    }
    keeper->known = keeper->learnt;
    if (chore->kind == CHORE_ADOPT)
        keeper->committed = -1;
    vec_free(&keeper->busy);
    chore->done(chore);
    keeper->chore = NULL;
    vault->busy--;
    proceed(keeper);
    vault_advance(vault);
}

static void swept(struct chore *chore) {
    struct keeper *keeper = chore->context;
    struct vault *vault = keeper->vault;
    if (chore->error.code && vault->job && !(vault->job->warned & WARNED_OF_RETENTION))
        job_warn(vault->job, WARNED_OF_RETENTION, "an old checkpoint stays: %s",
                 chore->error.message);
    else if (chore->error.code)
        log_about(LOG_WARNING, about_job(vault->tenant.name), "an old checkpoint stays: %s",
                  chore->error.message);
    if (keeper->flush_phase != FLUSH_SWEEPING)
        return;
    const struct error *err = &keeper->flush.error;
    keeper->flush_phase = FLUSH_NONE;
    vault_flushed(vault, keeper->flush_job.durable, err->code ? err : NULL);
}

static void queue_sweep(struct keeper *keeper) {
    if (!keeper->sweep_queued)
        TAILQ_INSERT_TAIL(&keeper->chores, &keeper->sweep, link);
    keeper->sweep_queued = true;
}

/* Returns whether it has anything to do. */
static bool prepare_sweep(struct keeper *keeper) {
    const Pb__RootOptions *options = &keeper->vault->root.options;
    keeper->sweep_queued = false;
    keeper->sweep.error.code = 0;
    if (keeper->flush_phase == FLUSH_ENDED)
        keeper->flush_phase = FLUSH_SWEEPING;
    if (keeper->committed < 0 || !(options->keep || keeper->untidy) ||
        !rooted_busy_steps(keeper->vault->job, &keeper->busy))
        return false;
    keeper->untidy = false;
    keeper->retention = (struct retention){.below = keeper->committed,
                                           .keep = options->keep,
                                           .keep_every = options->keep_every,
                                           .busy = &keeper->busy};
    return true;
}

static void proceed(struct keeper *keeper) {
    for (struct chore *chore; !keeper->chore && (chore = TAILQ_FIRST(&keeper->chores));) {
        TAILQ_REMOVE(&keeper->chores, chore, link);
        if (chore == &keeper->sweep && !prepare_sweep(keeper)) {
            swept(chore);
            continue;
        }
        keeper->chore = chore;
        keeper->learnt = keeper->known;
        keeper->work = (struct work){.run = run_chore, .done = chore_done};
        keeper->vault->busy++;
        work_submit(keeper->vault->daemon->workers, &keeper->work);
    }
}

void keeper_queue(struct keeper *keeper, struct chore *chore) {
    TAILQ_INSERT_TAIL(&keeper->chores, chore, link);
    proceed(keeper);
}

bool keeper_ready(const struct keeper *keeper) {
    return keeper->known.based;
}

struct label keeper_label(const struct keeper *keeper) {
    return keeper->known.label;
}

static void flushed(struct chore *chore) {
    struct keeper *keeper = chore->context;
    struct vault *vault = keeper->vault;
    struct flush *flush = &keeper->flush_job;
    vault->daemon->tally.failures[OP_FLUSH] += chore->error.code != 0;
    if (chore->error.code)
        log_about(LOG_ERR, about_job(vault->tenant.name), "the flush to %s failed: %s",
                  vault->root.folder.path, chore->error.message);
    if (chore->error.code == -ESTALE && !vault->job)
        shelf_clear(vault);
    if (flush->written)
        log_about(LOG_INFO, about_step(vault->tenant.name, flush->durable.step),
                  "flushed step %" PRId64 " to %s", flush->durable.step, vault->root.folder.path);
    message_free(flush->roster);
    keeper->flush_phase = FLUSH_ENDED;
    queue_sweep(keeper);
}

void keeper_flush(struct keeper *keeper, int64_t step) {
    struct vault *vault = keeper->vault;
    if (keeper->flush_phase != FLUSH_NONE)
        return;
    keeper->flush_job = (struct flush){.vault = vault, .up_to = step, .durable = NO_STEP};
    keeper->flush = (struct chore){CHORE_FLUSH, .done = flushed, .context = keeper};
    const struct snapshot *newest = shelf_newest(vault);
    if (newest ? !newest->durable : vault->root.options.memory && vault->roster) {
        keeper->flush_job.roster = vault->roster ? message_copy(vault->roster) : NULL;
        keeper->flush_phase = FLUSH_WRITING;
        TAILQ_INSERT_TAIL(&keeper->chores, &keeper->flush, link);
    } else {
        flushed(&keeper->flush);
    }
    proceed(keeper);
}

void keeper_note_durable(struct vault *vault, struct step_id durable) {
    struct keeper *keeper = vault->keeper;
    if (!keeper->known.locked && keeper->flush_phase == FLUSH_NONE)
        return;
    keeper->committed = MAX(keeper->committed, durable.step);
    if (durable.step >= keeper->known.label.base.step)
        keeper->known.label.base = durable;
}

void keeper_saved(struct keeper *keeper, bool untidy) {
    keeper->untidy |= untidy;
    queue_sweep(keeper);
    proceed(keeper);
}

static void run_beat(struct work *work) {
    struct keeper *keeper = CONTAINER_OF(work, struct keeper, beat);
    const struct root *root = &keeper->vault->root;
    const struct label *label = &keeper->checked.label;
    root->folder.storage->touch(root->folder.descriptor, ROOT_FILE);
    uint64_t id;
    struct error ignored;
    keeper->outdated = false;
    if (!root->options.memory || !keeper->checked.based)
        return;
    struct stored_step base = label->base.step < 0 ? (struct stored_step){.kind = STEP_UNREADABLE}
                                                   : root_look(&root->folder, label->base.step);
    keeper->outdated =
        (root_read_id(&root->folder, &id, &ignored) == 0 && id != label->root) ||
        (base.kind != STEP_UNREADABLE && !checkpoint_id_equal(base.id, label->base.id));
}

static void beaten(struct work *work) {
    struct keeper *keeper = CONTAINER_OF(work, struct keeper, beat);
    keeper->beating = false;
    keeper->vault->busy--;
    /* Or no later snapshot would count. The next one looks again. */
    if (keeper->outdated && step_is(keeper->checked.label.base, keeper->known.label.base))
        keeper->known.based = false;
    vault_advance(keeper->vault);
}

void keeper_tick(struct keeper *keeper, bool live, uint64_t now) {
    if (!live || keeper->beating || keeper->known.lock < 0 || now < keeper->beat_ms)
        return;
    keeper->beating = true;
    keeper->beat_ms = now + ROOT_BEAT_MS - HEARTBEAT_MS / 2;
    keeper->checked = keeper->known;
    keeper->beat = (struct work){.run = run_beat, .done = beaten};
    keeper->vault->busy++;
    work_submit(keeper->vault->daemon->workers, &keeper->beat);
}

bool keeper_idle(const struct keeper *keeper) {
    return !keeper->chore && !keeper->beating && TAILQ_EMPTY(&keeper->chores);
}
