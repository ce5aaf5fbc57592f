/* The two rounds around a resume's load on this node: finding the steps that could be loaded, and
 * adopting the one that has been. */
#include <inttypes.h>

#include "daemon/job/root_access.h"
#include "daemon/job/streams.h"
#include "daemon/service/log.h"
#include "daemon/snapshot/memory_store.h"

struct resume {
    Pb__Offers *offers; /* for the ranks */
};

static bool open_resume(struct round *round) {
    return (round->resume = calloc(1, sizeof *round->resume));
}

static void join(struct round *round) {
    root_access_join(round, (Pb__Joined)PB__JOINED__INIT);
}

static bool take_offers(struct round *round, const Pb__Offers *offers) {
    if (!offers ||
        (member_round_claims_root(&round->core) &&
         !memory_stores_offer(job_cache(round->job), offers)) ||
        !(round->resume->offers = message_copy(offers)))
        return false;
    /* The ranks need not know which members hold a snapshot. */
    for (size_t i = 0; i < offers->n_offers; i++)
        round->resume->offers->offers[i]->n_holders = 0;
    return true;
}

static void adopt(const struct round *round) {
    const Pb__RootCall *call = round->core.root;
    if (member_round_claims_root(&round->core))
        cache_adopt(job_cache(round->job), call);
    if (call->step >= 0)
        log_about(LOG_INFO, about_step(round->job->member.job.name, call->step),
                  "resumed step %" PRId64 " of %s from %s", call->step, round->folder.store->path,
                  call->snapshot.len ? "memory" : "storage");
}

static void start(struct round *round, const Pb__Plan *plan) {
    bool ok = streams_allocate(round, 0);
    if (ok && member_round_has_action(&round->core, PB__ROOT_CALL__ACTION__FIND))
        ok = take_offers(round, plan->offers);
    else if (ok)
        adopt(round);
    if (!ok)
        round_fail_for_memory(round);
}

/* Storage changes only once all members are ready, since then no node has a later snapshot that it
 * could flush. */
static void all_ready(struct round *round, const Pb__AllReady *message) {
    (void)message;
    if (member_round_has_action(&round->core, PB__ROOT_CALL__ACTION__ADOPT) &&
        member_round_claims_root(&round->core) && round_has_rank_0(round) && job_cache(round->job))
        root_access_queue_task(round, TASK_ADOPT);
}

static bool is_ready(const struct round *round) {
    (void)round;
    return true;
}

static bool is_finished(const struct round *round) {
    return round->core.state.all_ready && !round->working;
}

static bool report_ready(struct round *round) {
    round_send(round, REPORT(round->core.sequence, READY, ready, &(Pb__Ready)PB__READY__INIT));
    return true;
}

static Pb__Outcome outcome(struct round *round, size_t call, struct outcome_parts *parts) {
    (void)call;
    (void)parts;
    return round->resume->offers ? OUTCOME(OFFERS, offers, round->resume->offers)
                                 : (Pb__Outcome)PB__OUTCOME__INIT;
}

static void release(struct round *round) {
    message_free(round->resume->offers);
    free(round->resume);
    round->resume = NULL;
}

const struct round_ops resume_ops = {.name = "resume",
                                     .kind = KIND_RESUME,
                                     .open = open_resume,
                                     .join = join,
                                     .start = start,
                                     .is_ready = is_ready,
                                     .is_finished = is_finished,
                                     .report_ready = report_ready,
                                     .all_ready = all_ready,
                                     .report_finished = round_report_no_files,
                                     .outcome = outcome,
                                     .release = release};
