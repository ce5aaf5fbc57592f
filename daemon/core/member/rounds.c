/* The member's rounds: turns calls, orders and deadlines into events, and has the actions that
 * follow carried out. */
#include "daemon/core/member/rounds.h"

#include "daemon/core/member/snapshot_list.h"

static struct member_round *find_round(const struct member *member, uint64_t sequence) {
    struct member_round *round;
    TAILQ_FOREACH(round, &member->rounds, link)
        if (round->sequence == sequence)
            break;
    return round;
}

static struct member_round *open_round(struct member *member, uint64_t sequence) {
    struct member_round *round = member->host->new_round(member);
    if (!round)
        return NULL;
    *round = (struct member_round){.member = member,
                                   .sequence = sequence,
                                   .state.progress_ms = member->host->now_ms(),
                                   .step = -1,
                                   .culprit = -1};
    TAILQ_INSERT_TAIL(&member->rounds, round, link);
    member->round_count++;
    return round;
}

void member_round_free(struct member_round *round) {
    struct member *member = round->member;
    TAILQ_REMOVE(&member->rounds, round, link);
    member->round_count--;
    vec_free(&round->callers);
    buffer_free(&round->missed_path);
    member->host->free_round(round);
}

/* ---- Actions ---- */

static void report_failure(struct member_round *round) {
    Pb__Failure failure = error_to_message(&round->error);
    member_send(round->member, REPORT(round->sequence, FAILED, failed, &failure));
}

static bool has_called(const struct member_round *round, uint32_t rank) {
    for (size_t i = 0; i < round->callers.count; i++)
        if (round->callers.at[i] == rank)
            return true;
    return false;
}

static void report_late(struct member_round *round) {
    const struct member *member = round->member;
    vec_u32 absent = {0};
    for (size_t i = 0; i < member->ranks.count; i++) {
        uint32_t rank = member->ranks.at[i].rank;
        if (!has_called(round, rank) && !vec_push(&absent, rank))
            break;
    }
    round->culprit = absent.count ? (int64_t)absent.at[0] : -1;
    error_format(&round->error, -ETIMEDOUT, 0, "not every rank called in time");
    Pb__Late late = PB__LATE__INIT;
    late.ranks = absent.at;
    late.n_ranks = absent.count;
    late.path = to_binary(round->path);
    member_send(round->member, REPORT(round->sequence, LATE, late, &late));
    vec_free(&absent);
}

/* A snapshot that is still pending has failed. Without a coordinator, though, nobody knows whether
 * it has become complete, so it stays. */
static void drop_failed_snapshot(const struct member_round *round) {
    struct cache_policy *cache = round->member->cache;
    if (!cache || !round->root || round->kind != KIND_SAVE || round->member->coordinator_lost)
        return;
    struct snapshot *snapshot = snapshots_find(cache, round->id);
    if (snapshot && snapshot->pending)
        snapshots_drop(cache, snapshot);
}

static void release(struct member_round *round) {
    drop_failed_snapshot(round);
    round->member->host->perform(round, DO_RELEASE, NULL);
    round->root = NULL;
    round->path = (struct span){0};
}

static void step(struct member_round *round, enum member_event event, const Pb__Order *order) {
    struct member *member = round->member;
    enum member_action action = member_state_step(&round->state, event, member->host->now_ms());
    switch (action) {
    case DO_NOTHING:
        break;
    case DO_REPORT_FAILURE:
        report_failure(round);
        break;
    case DO_REPORT_LATE:
        report_late(round);
        break;
    case DO_REPORT_STOPPED:
        member_send(member, REPORT(round->sequence, STOPPED, stopped, EMPTY_BODY));
        break;
    case DO_RELEASE:
        release(round);
        break;
    default:
        member->host->perform(round, action, order);
    }
}

/* ---- Events from this node ---- */

void member_round_step(struct member_round *round, enum member_event event) {
    step(round, event, NULL);
}

void member_round_fail(struct member_round *round, int64_t culprit, const struct error *cause) {
    if (round->state.phase <= MEMBER_FINISHED) {
        round->error = *cause;
        round->culprit = culprit;
        step(round, ON_FAILURE, NULL);
    }
    if (round->member->coordinator_lost)
        step(round, ON_FAILED_END, NULL);
}

/* A rank that calls for a round that gave up on it is either late or has skipped that call. Only
 * another path shows that it has skipped; with the same path, it could mix two steps' states. */
static bool has_skipped(const struct member_round *round, struct span path) {
    return path.size && round->missed_path.count &&
           !span_equal(buffer_span(&round->missed_path), path);
}

struct member_round *member_round_for_call(struct member *member, uint32_t rank, uint64_t *sequence,
                                           struct span path) {
    struct member_rank *caller = member_find_rank(member, rank);
    struct member_round *round;
    *sequence = MAX(*sequence, caller->next_sequence);
    while ((round = find_round(member, *sequence)) && has_skipped(round, path))
        ++*sequence;
    caller->next_sequence = *sequence + 1;
    return round ? round : open_round(member, *sequence);
}

static void start_if_gathered(struct member_round *round) {
    const struct member *member = round->member;
    if (round->sequence < member->first_sequence && !member_round_has_outcome(round)) {
        error_format(&round->error, -ECONNRESET, 0,
                     "a daemon of the job was restarted during this call; call again");
        step(round, ON_FAILED_END, NULL);
    } else if (member->all_connected && round->callers.count == member->ranks.count) {
        step(round, ON_ALL_CALLED, NULL);
    }
}

void member_round_count_call(struct member_round *round, uint32_t rank) {
    const struct member *member = round->member;
    if (!vec_push(&round->callers, rank))
        member_round_fail(round, -1, &(struct error){-ENOMEM, "out of memory"});
    if (member->stopping)
        member_round_fail(round, -1, &(struct error){-ESHUTDOWN, "dcpd is shutting down"});
    if (round->sequence >= member->broken_from)
        member_round_fail(round, -1, &member->broken);
    start_if_gathered(round);
}

void member_rounds_start(struct member *member) {
    struct member_round *round;
    TAILQ_FOREACH(round, &member->rounds, link)
        start_if_gathered(round);
}

/* ---- Events from the coordinator ---- */

/* The plan is taken even if its round has failed here, since the coordinator will not send it
 * again. */
static int cache_plan(struct member *member, const Pb__MemberPlan *message, struct error *err) {
    node_plan_unref(member->plan);
    member->plan = NULL;
    member->plan_count++;
    int r = member->layout ? node_plan_build(member->layout, message, &member->plan, err)
                           : error_set(err, -EBADMSG, "the coordinator sent a plan out of order");
    if (r < 0) {
        /* Sending the layout again makes the coordinator send the plan again. */
        node_layout_free(member->layout);
        member->layout = NULL;
    }
    return r;
}

static void receive_plan(struct member *member, struct member_round *round,
                         const Pb__Order *order) {
    const Pb__Plan *plan = order->plan;
    struct error err = {0};
    if (plan->servers && member->cache)
        member->cache->host->set_servers(member->cache, plan->servers);
    if (plan->save && cache_plan(member, plan->save, &err) < 0 && round)
        member_round_fail(round, -1, &err);
    if (!round || round->state.phase != MEMBER_JOINED)
        return;
    checkpoint_id_read(&round->id, from_binary(plan->checkpoint_id));
    if (member_round_claims_root(round) && !member->cache)
        member_round_fail(round, -1,
                          &(struct error){-ECANCELED, "the root was closed during the call"});
    step(round, ON_PLAN, order);
}

/* The round is opened if none of this node's ranks has called yet, so that they learn its end. */
static void receive_failure(struct member *member, struct member_round *round, uint64_t sequence,
                            const Pb__RoundFailure *failure, enum member_event event) {
    if ((!round && !(round = open_round(member, sequence))) || member_round_has_outcome(round))
        return;
    /* The coordinator's cause replaces this node's, so that every rank gets the same one. */
    error_from_message(failure->cause, &round->error);
    if (!round->missed_path.count && failure->missed_path.len)
        buffer_add(&round->missed_path, failure->missed_path.data, failure->missed_path.len);
    step(round, event, NULL);
}

void member_rounds_receive(struct member *member, const Pb__Order *order) {
    struct member_round *round = find_round(member, order->sequence);
    switch (order->body_case) {
    case PB__ORDER__BODY_PLAN:
        receive_plan(member, round, order);
        break;
    case PB__ORDER__BODY_ALL_READY:
        if (round)
            step(round, ON_ALL_READY, order);
        break;
    case PB__ORDER__BODY_ABORT:
        receive_failure(member, round, order->sequence, order->abort, ON_ABORT);
        break;
    case PB__ORDER__BODY_FAILED:
        receive_failure(member, round, order->sequence, order->failed, ON_FAILED_END);
        break;
    case PB__ORDER__BODY_SUCCEEDED:
        if (order->succeeded->keep && member->cache)
            cache_policy_keep(member->cache, order->succeeded->keep);
        if (round)
            step(round, ON_SUCCESS, order);
        break;
    default:
        if (round && round->state.phase >= MEMBER_COPYING && round->state.phase <= MEMBER_FINISHED)
            member->host->notify(member, round, order);
    }
}

/* ---- Deadlines ---- */

static bool may_get_a_call(const struct member_round *round) {
    const struct member *member = round->member;
    for (size_t i = 0; i < member->ranks.count; i++)
        if (member->ranks.at[i].connected && member->ranks.at[i].next_sequence <= round->sequence)
            return true;
    return !member->all_connected;
}

static void fail_if_stuck(struct member_round *round, uint64_t now) {
    static const char *const names[] = {
        [KIND_SAVE] = "save", [KIND_LOAD] = "load", [KIND_RESUME] = "resume"};
    uint64_t timeout_ms = round->member->job.timeout_ms;
    struct round_wait wait = round->member->host->waiting_for(round);
    if (!*wait.what.text || now < MAX(round->state.progress_ms, wait.progress_ms) + timeout_ms)
        return;
    struct error err;
    error_format(&err, -ETIMEDOUT, 0,
                 "the %s of %s made no progress for %s, waiting for %s; check that, or raise "
                 "DCPD_TIMEOUT",
                 names[round->kind], show_text(round->path).text, show_duration(timeout_ms).text,
                 wait.what.text);
    member_round_fail(round, -1, &err);
}

static void enforce_deadline(struct member_round *round, uint64_t now) {
    const struct job_settings *job = &round->member->job;
    const struct member_state *state = &round->state;
    if (state->phase == MEMBER_GATHERING) {
        if (now >= state->progress_ms + job->timeout_ms)
            step(round, ON_RANKS_LATE, NULL);
    } else if (!state->failed) {
        fail_if_stuck(round, now);
    } else if (state->reached != MEMBER_FINISHED &&
               now >= state->progress_ms + 2 * job->timeout_ms + job->silence_ms) {
        /* The coordinator should have ended the round by now, and cannot commit it without this
         * node. */
        step(round, ON_FAILED_END, NULL);
    }
}

void member_rounds_tick(struct member *member) {
    uint64_t now = member->host->now_ms();
    bool rejoining = member->rejoined && !member->all_connected;
    struct member_round *round, *next;
    TAILQ_FOREACH_SAFE(round, &member->rounds, link, next) {
        if (round->state.phase == MEMBER_OVER && !may_get_a_call(round))
            member_round_free(round);
        else if (!member_round_has_outcome(round) && !rejoining)
            enforce_deadline(round, now);
    }
}

/* ---- Questions about rounds ---- */

/* Whether the ranks should make an interrupted call again after they have rejoined. A node that is
 * silent has had its time. A node that is stopping may take long over its flush, which only a
 * root's checkpoints wait for. */
static bool is_worth_repeating(const struct member_round *round) {
    const struct member *member = round->member;
    if (!member->interrupted || round->state.reached >= MEMBER_COPYING ||
        round->error.code == -ETIMEDOUT)
        return false;
    return round->root ? !member_round_in_memory(round) || round->error.code != -ESHUTDOWN
                       : !member->stopping;
}

void member_round_mark_outcome(const struct member_round *round, Pb__Outcome *outcome) {
    const struct member *member = round->member;
    outcome->sequence = round->sequence;
    outcome->interrupted = round->state.failed && member->all_connected &&
                           (member->interrupted || round->sequence < member->first_sequence);
    outcome->again = outcome->interrupted && is_worth_repeating(round);
}

bool member_round_follows_snapshot(const struct member_round *round) {
    const struct member_round *other;
    TAILQ_FOREACH(other, &round->member->rounds, link)
        if (other->sequence < round->sequence && member_round_in_memory(other))
            return member_round_in_memory(round);
    return false;
}

bool member_list_saving_steps(const struct member *member, vec_u64 *steps) {
    const struct member_round *round;
    TAILQ_FOREACH(round, &member->rounds, link)
        if (member_round_is_open_save(round) && !member_round_in_memory(round) &&
            !vec_push(steps, (uint64_t)round->step))
            return false;
    return true;
}
