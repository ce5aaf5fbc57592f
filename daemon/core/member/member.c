/* The member's view of its job as a whole. */
#include "daemon/core/member/member.h"

#include "common/net/frame.h"
#include "daemon/core/member/cache_policy.h"
#include "daemon/core/member/rounds.h"

void member_init(struct member *member, const struct member_host *host, struct job_settings job,
                 const struct error *interruption) {
    *member = (struct member){.host = host,
                              .job = job,
                              .broken_from = UINT64_MAX,
                              .rejoined = interruption != NULL,
                              .rejoining_since_ms = host->now_ms()};
    if (interruption)
        member->interruption = *interruption;
    TAILQ_INIT(&member->rounds);
}

void member_free(struct member *member) {
    struct member_round *round, *next;
    TAILQ_FOREACH_SAFE(round, &member->rounds, link, next)
        member_round_free(round);
    node_layout_free(member->layout);
    node_plan_unref(member->plan);
    vec_free(&member->ranks);
    buffer_free(&member->warnings);
    buffer_free(&member->job.attempt);
    free(member->job.name);
}

void member_send(struct member *member, const Pb__Report *report) {
    if (!member->coordinator_lost)
        member->host->send(member, report);
}

bool member_is_named(const struct member *member, struct span name, struct span attempt) {
    return span_equal(span_of(member->job.name), name) &&
           span_equal(buffer_span(&member->job.attempt), attempt);
}

struct member_rank *member_find_rank(const struct member *member, uint32_t rank) {
    for (size_t i = 0; i < member->ranks.count; i++)
        if (member->ranks.at[i].rank == rank)
            return &member->ranks.at[i];
    return NULL;
}

bool member_add_rank(struct member *member, uint32_t rank, uint64_t first_sequence) {
    if (!vec_push(&member->ranks, (struct member_rank){rank, true, first_sequence}))
        return false;
    member->connected_ranks++;
    Pb__RanksConnected connected = PB__RANKS_CONNECTED__INIT;
    connected.ranks = &rank;
    connected.n_ranks = 1;
    connected.rejoining = member->rejoined;
    member_send(member, REPORT(first_sequence, CONNECTED, connected, &connected));
    return true;
}

static void report_left(struct member *member, uint64_t from, const struct error *cause) {
    Pb__Failure failure = error_to_message(cause);
    Pb__RankLeft left = PB__RANK_LEFT__INIT;
    left.cause = &failure;
    left.rejoining = member->interrupted;
    member_send(member, REPORT(from, LEFT, left, &left));
}

void member_remove_rank(struct member *member, uint32_t rank, const struct error *cause) {
    struct member_rank *gone = member_find_rank(member, rank);
    gone->connected = false;
    member->connected_ranks--;
    /* After an interruption, the other members have been told the true cause already. */
    if (!member->interrupted)
        report_left(member, gone->next_sequence, cause);
}

void member_interrupt(struct member *member, const struct error *cause) {
    uint64_t from = UINT64_MAX - 1;
    for (size_t i = 0; i < member->ranks.count; i++)
        if (member->ranks.at[i].connected)
            from = MIN(from, member->ranks.at[i].next_sequence);
    member->interrupted = true;
    report_left(member, from, cause);
}

void member_stop(struct member *member) {
    member->stopping = true;
    if (!member_is_broken(member) && !member_has_lost_rank(member))
        member_interrupt(member, &(struct error){-ESHUTDOWN, "dcpd is shutting down"});
}

static void break_job(struct member *member, uint64_t from, const struct error *cause) {
    member->broken_from = from;
    member->broken = *cause;
    struct member_round *round;
    TAILQ_FOREACH(round, &member->rounds, link)
        if (round->sequence >= from)
            member_round_fail(round, -1, cause);
}

void member_lose_coordinator(struct member *member, bool rejoin, const struct error *cause) {
    member->interrupted |= rejoin && !member_is_broken(member);
    member->coordinator_lost = true;
    break_job(member, 0, cause);
}

static void receive_broken(struct member *member, uint64_t from, const Pb__Broken *broken) {
    struct error cause;
    error_from_message(broken->cause, &cause);
    member->interrupted |= (bool)broken->rejoin;
    if (from < member->broken_from)
        break_job(member, from, &cause);
}

/* The coordinator waits for an answer, even if this node has no snapshot cache any more. */
static void receive_flush(struct member *member, const Pb__Flush *flush) {
    if (member->cache)
        member->cache->host->flush(member->cache, flush->up_to);
    else
        member_send(member,
                    REPORT(0, FLUSH_ENDED, flush_ended, &(Pb__FlushEnded)PB__FLUSH_ENDED__INIT));
}

void member_receive(struct member *member, const Pb__Order *order) {
    struct cache_policy *cache = member->cache;
    if (member->coordinator_lost)
        return;
    switch (order->body_case) {
    case PB__ORDER__BODY__NOT_SET:
        break;
    case PB__ORDER__BODY_ALL_CONNECTED:
        member->all_connected = true;
        member->first_sequence = order->sequence;
        member_rounds_start(member);
        break;
    case PB__ORDER__BODY_BROKEN:
        receive_broken(member, order->sequence, order->broken);
        break;
    case PB__ORDER__BODY_HOLD_STEPS:
    case PB__ORDER__BODY_TARGET:
        member->host->notify(member, NULL, order);
        break;
    case PB__ORDER__BODY_KEEP:
        if (cache)
            cache_policy_keep(cache, order->keep);
        break;
    case PB__ORDER__BODY_FLUSH:
        receive_flush(member, order->flush);
        break;
    case PB__ORDER__BODY_FLUSHED:
        if (cache)
            cache_policy_receive_flushed(cache, order->flushed);
        break;
    default:
        member_rounds_receive(member, order);
    }
    if (cache)
        cache_policy_advance(cache);
}

unsigned member_open_rounds(const struct member *member) {
    unsigned count = 0;
    const struct member_round *round;
    TAILQ_FOREACH(round, &member->rounds, link)
        count += round->state.phase != MEMBER_OVER;
    return count;
}

/* A call does not wait for a daemon to come back as long as it would wait for a slow rank. */
static int limit_rejoining(struct member *member, struct error *err) {
    uint64_t now = member->host->now_ms(), timeout_ms = rejoin_timeout_ms(member->job.silence_ms);
    if (!member->rejoined || member->all_connected || member->coordinator_lost ||
        !member_open_rounds(member))
        member->rejoining_since_ms = now;
    if (now - member->rejoining_since_ms < timeout_ms)
        return 0;
    return error_set(err, member->interruption.code,
                     "%s; not all ranks were back within %s, so check their daemon or restart the "
                     "job",
                     member->interruption.message, show_duration(timeout_ms).text);
}

int member_tick(struct member *member, struct error *err) {
    member_rounds_tick(member);
    return limit_rejoining(member, err);
}
