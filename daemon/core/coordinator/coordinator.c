/* The coordinator's members: their arrival, their reports and their loss. */
#include "daemon/core/coordinator/internal.h"

struct coordinator *coordinator_new(const struct coordinator_host *host, void *context,
                                    struct checkpoint_id first_id, uint32_t world_size,
                                    uint64_t timeout_ms) {
    struct coordinator *coordinator = malloc(sizeof *coordinator);
    uint32_t *member_of_rank = new_array(world_size, sizeof *member_of_rank);
    if (!coordinator || !member_of_rank) {
        free(coordinator);
        free(member_of_rank);
        return NULL;
    }
    memset(member_of_rank, 0xff, world_size * sizeof *member_of_rank);
    *coordinator = (struct coordinator){.host = host,
                                        .context = context,
                                        .first_id = first_id,
                                        .timeout_ms = timeout_ms,
                                        .world_size = world_size,
                                        .member_of_rank = member_of_rank,
                                        .broken_from = UINT64_MAX};
    TAILQ_INIT(&coordinator->rounds);
    snapshot_policy_reset(&coordinator->policy);
    return coordinator;
}

static void break_job(struct coordinator *coordinator, uint64_t from, bool rejoin,
                      const struct error *cause) {
    step_barrier_fail(coordinator, cause);
    if (from >= coordinator->broken_from && rejoin <= coordinator->rejoin)
        return;
    coordinator->broken_from = from = MIN(from, coordinator->broken_from);
    coordinator->rejoin |= rejoin;
    coordinator->broken = *cause;
    send_broken(coordinator, NULL);
    struct coordinator_round *round, *next;
    TAILQ_FOREACH_SAFE(round, &coordinator->rounds, link, next)
        if (round->sequence >= from)
            coordinator_round_step(round, EVENT_FAILED, NO_INDEX, cause);
}

uint32_t coordinator_add_member(struct coordinator *coordinator, const char *node, void *peer) {
    struct member_record member = {.node = strdup(node), .peer = peer, .position = NO_INDEX};
    if (!member.node || coordinator_has_all_ranks(coordinator) ||
        !vec_push(&coordinator->members, member)) {
        free(member.node);
        return NO_INDEX;
    }
    const struct coordinator_round *round;
    TAILQ_FOREACH(round, &coordinator->rounds, link)
        if (round->state.phase == ROUND_OVER)
            send_failure(round, &member);
    if (coordinator->broken_from != UINT64_MAX)
        send_broken(coordinator, &member);
    return (uint32_t)coordinator->members.count - 1;
}

bool coordinator_list_members(const struct coordinator *coordinator, vec_members *members) {
    bool ok = true;
    for (size_t i = 0; ok && i < coordinator->members.count; i++) {
        const struct member_record *member = &coordinator->members.at[i];
        ok = vec_push(members, (struct member_summary){member->node, member->ranks, member->lost});
    }
    return ok;
}

/* Every rank has connected: numbers the members by their lowest ranks, and lets rounds start. */
static void start_job(struct coordinator *coordinator) {
    uint32_t position = 0;
    for (uint32_t rank = 0; rank < coordinator->world_size; rank++) {
        struct member_record *member = &coordinator->members.at[coordinator->member_of_rank[rank]];
        if (member->position == NO_INDEX)
            member->position = position++;
    }
    if (position < coordinator->members.count) {
        struct error err;
        error_format(&err, -EINVAL, 0, "a node joined the job without a rank of its own");
        break_job(coordinator, coordinator->next_sequence, false, &err);
        return;
    }
    coordinator->next_sequence = MAX(coordinator->next_sequence, coordinator->first_sequence);
    send_order(coordinator, NULL,
               ORDER(coordinator->first_sequence, ALL_CONNECTED, all_connected, EMPTY_BODY));
}

static void add_ranks(struct coordinator *coordinator, uint32_t member, uint64_t first_sequence,
                      const Pb__RanksConnected *connected) {
    for (size_t i = 0; i < connected->n_ranks; i++) {
        uint32_t rank = connected->ranks[i];
        if (rank >= coordinator->world_size || coordinator->member_of_rank[rank] != NO_INDEX) {
            struct error err;
            error_format(&err, -EINVAL, 0,
                         "node %s claims rank %u, which is taken or outside the job's %u ranks",
                         coordinator->members.at[member].node, rank, coordinator->world_size);
            break_job(coordinator, coordinator->next_sequence, connected->rejoining, &err);
            return;
        }
        coordinator->first_sequence = MAX(coordinator->first_sequence, first_sequence);
        coordinator->member_of_rank[rank] = member;
        coordinator->members.at[member].ranks++;
        coordinator->connected_ranks++;
    }
    if (connected->n_ranks && coordinator_has_all_ranks(coordinator))
        start_job(coordinator);
}

static void lose_rank(struct coordinator *coordinator, const struct member_record *member,
                      uint64_t from, const Pb__RankLeft *left) {
    struct error err;
    error_from_message(left->cause, &err);
    if (coordinator->members.count > 1)
        error_prefix(&err, "node %s", member->node);
    break_job(coordinator, from, left->rejoining, &err);
}

void coordinator_receive(struct coordinator *coordinator, uint32_t number, Pb__Report *report) {
    struct member_record *member = &coordinator->members.at[number];
    switch (member->lost ? PB__REPORT__BODY__NOT_SET : report->body_case) {
    case PB__REPORT__BODY__NOT_SET:
        break;
    case PB__REPORT__BODY_CONNECTED:
        add_ranks(coordinator, number, report->sequence, report->connected);
        break;
    case PB__REPORT__BODY_LEFT:
        lose_rank(coordinator, member, report->sequence, report->left);
        break;
    case PB__REPORT__BODY_SAVE_WANTED:
        step_barrier_open(coordinator, report->save_wanted->stop);
        break;
    case PB__REPORT__BODY_STEPS_HELD:
        step_barrier_count(coordinator, report->steps_held);
        break;
    case PB__REPORT__BODY_FLUSH_WANTED:
        snapshot_policy_flush_wanted(coordinator, member, report->flush_wanted);
        break;
    case PB__REPORT__BODY_FLUSH_ENDED:
        snapshot_policy_flush_ended(coordinator, report->flush_ended);
        break;
    case PB__REPORT__BODY_REPLICATED:
        snapshot_policy_replicated(coordinator, member, report->replicated);
        break;
    default:
        rounds_receive(coordinator, number, report);
        return;
    }
    message_free(report);
}

void coordinator_lose(struct coordinator *coordinator, uint32_t member, const struct error *cause) {
    coordinator->members.at[member].lost = true;
    /* The job breaks first, so that the members know why their rounds fail. */
    break_job(coordinator, coordinator->next_sequence, !coordinator->broken.code, cause);
    struct coordinator_round *round, *next;
    TAILQ_FOREACH_SAFE(round, &coordinator->rounds, link, next)
        coordinator_round_step(round, EVENT_LOST, member, cause);
    snapshot_policy_advance(coordinator);
}

bool coordinator_has_all_ranks(const struct coordinator *coordinator) {
    return coordinator->connected_ranks == coordinator->world_size;
}

void coordinator_tick(struct coordinator *coordinator) {
    struct coordinator_round *round, *next;
    TAILQ_FOREACH_SAFE(round, &coordinator->rounds, link, next) {
        uint64_t exported =
            round->destination ? coordinator->host->export_progress(round->destination).done : 0;
        bool moved = exported != round->exported;
        round->exported = exported;
        coordinator_round_step(round, moved ? EVENT_PROGRESS : EVENT_TICK, NO_INDEX, NULL);
    }
    snapshot_policy_advance(coordinator);
}

bool coordinator_busy(const struct coordinator *coordinator) {
    const struct coordinator_round *round;
    TAILQ_FOREACH(round, &coordinator->rounds, link)
        if (round->state.phase != ROUND_OVER || round->working)
            return true;
    return coordinator->barrier.open || coordinator->policy.flush_running;
}

void coordinator_free(struct coordinator *coordinator) {
    if (!coordinator)
        return;
    struct coordinator_round *round, *next;
    TAILQ_FOREACH_SAFE(round, &coordinator->rounds, link, next)
        coordinator_round_free(round);
    for (size_t i = 0; i < coordinator->members.count; i++) {
        free(coordinator->members.at[i].node);
        shared_layout_unref(coordinator->members.at[i].layout);
    }
    vec_free(&coordinator->members);
    job_plan_unref(coordinator->plan);
    snapshot_policy_reset(&coordinator->policy);
    free(coordinator->member_of_rank);
    free(coordinator);
}
