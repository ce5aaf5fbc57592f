#include "daemon/snapshot/vault.h"

#include <inttypes.h>

#include "common/base/machine.h"
#include "daemon/member/post.h"
#include "daemon/member/rooted.h"
#include "daemon/service/log.h"
#include "daemon/snapshot/custody.h"
#include "daemon/snapshot/depot.h"
#include "daemon/snapshot/maintenance.h"
#include "daemon/snapshot/memory_store.h"
#include "daemon/snapshot/replica.h"
#include "daemon/snapshot/shelf.h"
#include "daemon/snapshot/writing.h"

enum {
    RETRY_MS = 30000
};

struct flush_waiter {
    struct asker asker;
    uint64_t ticket; /* 0 to wait until the vault has settled without a job */
    uint64_t since_ms;
    TAILQ_ENTRY(flush_waiter) link;
};

struct vault *vault_find(const struct daemon *daemon, uint64_t device, uint64_t inode) {
    struct vault *vault;
    TAILQ_FOREACH(vault, &daemon->vaults, link)
        if (vault->root.device == device && vault->root.inode == inode)
            break;
    return vault;
}

static void tenant_free(struct tenant *tenant) {
    free(tenant->name);
    buffer_free(&tenant->attempt);
}

/* Nothing uses the vault meanwhile. */
static int furnish(struct vault *vault, const struct root *root, const struct tenant *tenant,
                   struct error *err) {
    struct tenant copy = *tenant;
    copy.name = strdup(tenant->name);
    copy.attempt = (struct buffer){0};
    buffer_add(&copy.attempt, tenant->attempt.at, tenant->attempt.count);
    if (!copy.name || copy.attempt.failed) {
        tenant_free(&copy);
        return error_memory(err);
    }
    store_ref(root->store);
    store_unref(vault->root.store);
    tenant_free(&vault->tenant);
    vault->root = *root;
    vault->tenant = copy;
    return 0;
}

static void vault_free(struct vault *vault) {
    TAILQ_REMOVE(&vault->daemon->vaults, vault, link);
    maintenance_free(vault->maintenance);
    message_free(vault->roster);
    store_unref(vault->root.store);
    tenant_free(&vault->tenant);
    free(vault);
}

int vault_new(struct daemon *daemon, const struct root *root, const struct tenant *tenant,
              struct vault **out, struct error *err) {
    struct vault *vault = malloc(sizeof *vault);
    if (!vault)
        return error_memory(err);
    *vault = (struct vault){.daemon = daemon,
                            .durable = NO_STEP,
                            .replicated = NO_STEP,
                            .expires_ms = now_ms() + daemon->options.linger_ms};
    TAILQ_INIT(&vault->shelf);
    TAILQ_INIT(&vault->copies);
    TAILQ_INIT(&vault->writings);
    TAILQ_INIT(&vault->offered);
    TAILQ_INIT(&vault->waiters);
    TAILQ_INSERT_TAIL(&daemon->vaults, vault, link);
    vault->maintenance = maintenance_new(vault);
    int r = vault->maintenance ? furnish(vault, root, tenant, err) : error_memory(err);
    if (r < 0)
        vault_free(vault);
    else
        *out = vault;
    return r;
}

bool vault_is_live(const struct vault *vault) {
    const struct job *job = vault->job;
    return job && !vault->closing_ticket && !job->interrupted && !job->bereft &&
           job->broken_from == UINT64_MAX;
}

bool vault_has_unflushed(const struct vault *vault) {
    const struct snapshot *newest = shelf_newest(vault);
    return newest && !newest->durable && newest->step.step >= vault->durable.step;
}

/* Only those with a manifest flush unasked, so that not every node waits for the lease. */
static bool owes_flush(const struct vault *vault) {
    bool leads = vault->daemon->stopping || !TAILQ_EMPTY(&vault->waiters);
    const struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &vault->shelf, link)
        leads |= snapshot_has_manifest(snapshot);
    return leads && !vault->job && !vault->flush_tried && vault_has_unflushed(vault);
}

bool vault_is_settled(const struct vault *vault) {
    return !vault->job && !owes_flush(vault) && maintenance_idle(vault->maintenance) &&
           !maintenance_lease(vault->maintenance) && !writings_busy(vault) &&
           TAILQ_EMPTY(&vault->waiters);
}

static void inherit(struct vault *vault, struct job *job) {
    struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &vault->shelf, link) {
        snapshot->inherited = true;
        for (size_t i = 0; i < snapshot->pieces.count; i++)
            if (snapshot->pieces.at[i]->staging)
                snapshot->pieces.at[i]->staging->owner = job;
    }
    vault->job = job;
    vault->roster_due = true;
    vault->durable = vault->replicated = NO_STEP;
    vault->closing_ticket = vault->clean_closes = 0;
    vault->flush_tried = false;
    vault->flush_error.code = 0;
    job->vault = vault;
}

int vault_claim(struct job *job, const struct root *root, struct error *err) {
    struct vault *vault = vault_find(job->daemon, root->device, root->inode);
    if (vault && vault->job == job && !vault->closing_ticket)
        return 0;
    if (job->vault && !job->vault->closing_ticket)
        return error_set(err, -EINVAL, "the job is using the root %s; close that first",
                         job->vault->root.store->path);
    if (vault && vault_is_live(vault))
        return error_set(
            err, -EBUSY,
            "another job (%s) is running on %s; stop it, or give this one another root",
            vault->tenant.name, root->store->path);
    if (job->vault || (vault && !vault_is_settled(vault)))
        return -EAGAIN;
    struct tenant tenant = {job->name, job->attempt, (uint32_t)job->ranks.count, job->timeout_ms,
                            job->silence_ms};
    int r = vault ? furnish(vault, root, &tenant, err)
                  : vault_new(job->daemon, root, &tenant, &vault, err);
    if (r >= 0)
        inherit(vault, job);
    return r;
}

static void detach(struct vault *vault) {
    struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &vault->shelf, link)
        if (snapshot->pending)
            shelf_settle(vault, snapshot);
    struct flush_waiter *waiter;
    TAILQ_FOREACH(waiter, &vault->waiters, link)
        waiter->ticket = 0;
    staging_pool_disown(&vault->daemon->staging_pool, vault->job, IDLE_BUFFERS_MS);
    vault->job->vault = NULL;
    vault->job = NULL;
    vault->expires_ms = now_ms() + vault->daemon->options.linger_ms;
    replicas_cancel(vault);
    memory_stores_withdraw(vault);
}

static void answer(const struct vault *vault, struct asker asker, const struct error *err) {
    struct buffer path = {0};
    if (vault && vault->durable.step >= 0)
        buffer_print(&path, "%s/%s", vault->root.store->path, step_name(vault->durable.step).text);
    asker_tell(asker, vault ? vault->durable.step : -1, buffer_text(&path),
               err && err->code ? err : NULL);
    buffer_free(&path);
}

static void dismiss(struct vault *vault, struct flush_waiter *waiter, const struct error *err) {
    TAILQ_REMOVE(&vault->waiters, waiter, link);
    answer(vault, waiter->asker, err);
    free(waiter);
}

/* Those with a ticket up to this one, or with 0 those without. */
static void answer_waiters(struct vault *vault, uint64_t ticket, const struct error *err) {
    struct flush_waiter *waiter, *next;
    TAILQ_FOREACH_SAFE(waiter, &vault->waiters, link, next)
        if (waiter->ticket <= ticket && !waiter->ticket == !ticket)
            dismiss(vault, waiter, err);
}

static void limit_waiting(struct vault *vault, uint64_t now) {
    struct flush_waiter *waiter, *next;
    TAILQ_FOREACH_SAFE(waiter, &vault->waiters, link, next) {
        if (now < MAX(waiter->since_ms, vault->progress_ms) + vault->tenant.timeout_ms)
            continue;
        struct error err;
        error_format(&err, -ETIMEDOUT, 0,
                     "the flush to %s made no progress for %s; check the storage, or raise "
                     "DCPD_TIMEOUT",
                     vault->root.store->path, show_duration(vault->tenant.timeout_ms).text);
        dismiss(vault, waiter, &err);
    }
}

static uint64_t ask_for_flush(struct vault *vault, bool closing) {
    Pb__Report report = PB__REPORT__INIT;
    report.kind = PB__REPORT__KIND__FLUSH;
    report.sequence = ++vault->tickets;
    report.closing = closing;
    post_report(vault->job, &report);
    return vault->tickets;
}

static void release(struct vault *vault) {
    shelf_clear(vault);
    vault->clean_closes = 0;
    staging_pool_disown(&vault->daemon->staging_pool, NULL, 0);
    staging_pool_expire(&vault->daemon->staging_pool, now_ms());
}

void vault_advance(struct vault *vault) {
    if (vault->job && vault->job->abandoned)
        detach(vault);
    if (vault->job && !vault->closing_ticket && vault->job->broken_from != UINT64_MAX)
        vault->closing_ticket = ask_for_flush(vault, true);
    maintenance_keep_lease(vault->maintenance, now_ms());
    if (vault->job || !maintenance_idle(vault->maintenance))
        return;
    if (owes_flush(vault)) {
        maintenance_flush(vault->maintenance, INT64_MAX);
        return;
    }
    if (maintenance_release(vault->maintenance))
        return;
    if (vault->clean_closes == vault->tenant.ranks && !vault->flush_error.code)
        release(vault);
    answer_waiters(vault, 0, &vault->flush_error);
    rooted_wake(vault->daemon);
}

static void note_flush(struct vault *vault, const struct error *err) {
    vault->flush_tried = true;
    if (!err || !err->code)
        shelf_mark_spare(vault);
    vault->flush_error = err ? *err : (struct error){0};
    vault->retry_ms = now_ms() + RETRY_MS;
}

void vault_flushed(struct vault *vault, struct step_id durable, const struct error *err) {
    if (!vault->job) {
        note_flush(vault, err);
        return;
    }
    Pb__Report report = PB__REPORT__INIT;
    Pb__Step step = step_to_message(&durable);
    Pb__Failure failure;
    report.kind = PB__REPORT__KIND__FLUSHED;
    report.durable = &step;
    if (err) {
        failure = error_to_message(err);
        report.failure = &failure;
    }
    post_report(vault->job, &report);
}

static void hear_of_flush(struct vault *vault, const Pb__Order *order) {
    struct error err = {0};
    if (order->failure)
        error_from_message(order->failure, &err);
    if (order->sequence)
        answer_waiters(vault, order->sequence, &err);
    if (order->closing)
        note_flush(vault, &err);
    if (order->closing || (vault->closing_ticket && order->sequence >= vault->closing_ticket))
        detach(vault);
}

void vault_obey(struct vault *vault, const Pb__Order *order) {
    const Pb__Keeping *keeping = order->keeping;
    if (order->roster)
        depot_set_roster(vault, order->roster);
    if (keeping) {
        struct snapshot *ended = shelf_find(vault, step_from_message(keeping->ended).id);
        if (ended)
            shelf_settle(vault, ended);
        if (keeping->durable)
            shelf_note_durable(vault, step_from_message(keeping->durable));
        vault->replicated = step_from_message(keeping->replicated);
        tally_job_statistics(&vault->daemon->tally, vault->tenant.name)->replicated =
            vault->replicated.step;
        shelf_keep(vault, keeping);
        if (keeping->copy)
            replicas_fetch(vault, step_from_message(keeping->copy), keeping->replicas);
    }
    if (order->kind == PB__ORDER__KIND__FLUSH)
        maintenance_flush(vault->maintenance, order->step);
    if (order->kind == PB__ORDER__KIND__FLUSHED)
        hear_of_flush(vault, order);
    vault_advance(vault);
}

static void add_waiter(struct vault *vault, struct asker asker, uint64_t ticket) {
    struct flush_waiter *waiter = malloc(sizeof *waiter);
    if (waiter) {
        *waiter = (struct flush_waiter){.asker = asker, .ticket = ticket, .since_ms = now_ms()};
        TAILQ_INSERT_TAIL(&vault->waiters, waiter, link);
    } else {
        struct error err;
        (void)error_memory(&err);
        answer(vault, asker, &err);
    }
    vault_advance(vault);
}

void vault_flush(struct vault *vault, struct asker asker) {
    vault->flush_tried = false;
    add_waiter(vault, asker, vault_is_live(vault) ? ask_for_flush(vault, false) : 0);
}

void vault_close(struct job *job, const struct root *root, bool clean, struct asker asker) {
    struct vault *vault = vault_find(job->daemon, root->device, root->inode);
    /* Its job may have been interrupted since it claimed the vault. */
    if (!vault ||
        !job_is_named(job, span_of(vault->tenant.name), buffer_span(&vault->tenant.attempt))) {
        answer(NULL, asker, NULL);
        return;
    }
    vault->clean_closes += clean;
    if (vault->job && !vault->closing_ticket)
        vault->closing_ticket = ask_for_flush(vault, true);
    add_waiter(vault, asker, 0);
}

bool vault_awaits_coordinator(const struct vault *vault) {
    return !vault_is_live(vault) || !TAILQ_EMPTY(&vault->waiters);
}

void vaults_drop_asker(struct daemon *daemon, const void *context) {
    struct vault *vault;
    struct flush_waiter *waiter;
    TAILQ_FOREACH(vault, &daemon->vaults, link)
        TAILQ_FOREACH(waiter, &vault->waiters, link)
            if (waiter->asker.context == context)
                waiter->asker.answer = NULL;
}

static void expire(struct vault *vault) {
    const struct snapshot *newest = shelf_newest(vault);
    if (vault_has_unflushed(vault))
        log_about(LOG_ERR, about_step(vault->tenant.name, newest->step.step),
                  "step %" PRId64 " of %s is dropped without having reached storage",
                  newest->step.step, vault->root.store->path);
    shelf_clear(vault);
}

/* Returns true once nothing uses it. */
static bool come_to_rest(struct vault *vault) {
    depot_close(vault);
    writings_tick(vault, UINT64_MAX);
    return !vault->busy && TAILQ_EMPTY(&vault->writings) && TAILQ_EMPTY(&vault->offered);
}

void vaults_tick(struct daemon *daemon) {
    uint64_t now = now_ms();
    struct vault *vault, *next;
    TAILQ_FOREACH_SAFE(vault, &daemon->vaults, link, next) {
        if (vault->flush_error.code && now >= vault->retry_ms && !daemon->stopping)
            vault->flush_tried = false;
        tally_note_use(&daemon->tally, vault->tenant.name);
        limit_waiting(vault, now);
        depot_tick(vault);
        writings_tick(vault, now);
        vault_advance(vault);
        if (vault_is_settled(vault) && now >= vault->expires_ms)
            expire(vault);
        if (vault_is_settled(vault) && TAILQ_EMPTY(&vault->shelf) && come_to_rest(vault)) {
            custody_release(vault);
            vault_free(vault);
        }
    }
}

bool vaults_in_flight(const struct daemon *daemon) {
    const struct vault *vault;
    TAILQ_FOREACH(vault, &daemon->vaults, link)
        if (!vault_is_settled(vault))
            return true;
    return false;
}

void vaults_reclaim(struct daemon *daemon) {
    struct vault *vault;
    TAILQ_FOREACH(vault, &daemon->vaults, link)
        if (vault->job ? TAILQ_EMPTY(&vault->offered) : vault_is_settled(vault))
            shelf_drop_spare(vault);
}

void vaults_stop(struct daemon *daemon) {
    struct vault *vault;
    TAILQ_FOREACH(vault, &daemon->vaults, link)
        vault->flush_tried &= !vault->flush_error.code;
}

void vaults_close(struct daemon *daemon) {
    struct vault *vault, *next;
    TAILQ_FOREACH_SAFE(vault, &daemon->vaults, link, next) {
        if (!come_to_rest(vault))
            continue;
        daemon->unwritten |= vault->flush_error.code && vault_has_unflushed(vault);
        custody_leave(vault);
        expire(vault);
        vault_free(vault);
    }
}
