/* A node's part in the rounds around a resume's load: finding what there is, and adopting one. */
#include <inttypes.h>

#include "daemon/member/rooted.h"
#include "daemon/member/streams.h"
#include "daemon/service/log.h"
#include "daemon/snapshot/memory_store.h"
#include "daemon/snapshot/replica.h"

static int join(struct part *part, Pb__Report *report, struct buffer *scratch, struct error *err) {
    (void)part;
    (void)scratch;
    (void)err;
    report->is_load = true;
    return 0;
}

static bool take_offers(struct part *part, const Pb__Offers *offers) {
    if (!offers ||
        (rooted_claims(part) &&
         !memory_stores_offer(part->job->vault, offers->offers, offers->n_offers)) ||
        !(part->offers = message_copy(offers)))
        return false;
    for (size_t i = 0; i < offers->n_offers; i++)
        part->offers->offers[i]->n_holders = 0;
    return true;
}

static void adopt(const struct part *part) {
    struct vault *vault = part->job->vault;
    struct step_id chosen = {.step = part->root->step};
    bool from_memory = checkpoint_id_read(&chosen.id, from_binary(part->root->snapshot));
    vault->durable = from_memory ? NO_STEP : chosen;
    vault->replicated = NO_STEP;
    replicas_cancel(vault);
    memory_stores_adopt(vault, from_memory ? chosen : NO_STEP);
    struct job_statistics *job_statistics =
        tally_job_statistics(&vault->daemon->tally, part->job->name);
    job_statistics->staged = chosen.step;
    job_statistics->replicated = -1;
    job_statistics->durable = from_memory ? MIN(job_statistics->durable, chosen.step) : chosen.step;
}

static void log_resumed(const struct part *part) {
    int64_t step = part->root->step;
    if (step >= 0)
        log_about(LOG_INFO, about_step(part->job->name, step),
                  "resumed step %" PRId64 " of %s from %s", step, part->turn.store->path,
                  part->root->snapshot.len ? "memory" : "storage");
}

static void start(struct part *part, const Pb__Order *order) {
    bool ok = streams_allocate(part, 0);
    if (ok && part->root->action == PB__ROOT_CALL__ACTION__FIND) {
        ok = take_offers(part, order->offers);
    } else if (ok) {
        if (rooted_claims(part))
            adopt(part);
        log_resumed(part);
    }
    if (!ok)
        part_fail_for_memory(part);
}

static void report(struct part *part) {
    Pb__Report report = PB__REPORT__INIT;
    if (!part->ready) {
        part->ready = true;
        report.kind = PB__REPORT__KIND__READY;
        part_report(part, &report);
    }
    /* Storage changes only once no node has a later snapshot that it could flush. */
    if (part->all_ready && part->root->action == PB__ROOT_CALL__ACTION__ADOPT &&
        rooted_claims(part) && part_has_rank_0(part) && !part->root_adopted && part->job->vault) {
        part->root_adopted = true;
        part->task.kind = TASK_ADOPT;
        rooted_queue_task(part);
    }
    if (part->all_ready && !part->working && !part->finished) {
        part->finished = true;
        report.kind = PB__REPORT__KIND__FINISHED;
        part_report(part, &report);
    }
}

static void hear(struct part *part, const Pb__Order *order) {
    (void)part;
    (void)order;
}

static void outcome(const struct part *part, size_t call, Pb__Outcome *outcome,
                    struct outcome_parts *scratch) {
    (void)call;
    (void)scratch;
    outcome->result_case = part->offers ? PB__OUTCOME__RESULT_OFFERS : PB__OUTCOME__RESULT__NOT_SET;
    outcome->offers = part->offers;
}

static void release(struct part *part) {
    message_free(part->offers);
}

const struct part_kind part_resume = {"resume", join, start, report, hear, outcome, release};
