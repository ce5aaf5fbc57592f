/* The coordinator's rounds: turns the members' reports into events, and carries out the actions
 * that follow. */
#include "daemon/core/coordinator/internal.h"

void coordinator_round_free(struct coordinator_round *round) {
    TAILQ_REMOVE(&round->coordinator->rounds, round, link);
    Pb__Report **lists[] = {round->joined, round->ready, round->finished};
    for (size_t list = 0; list < COUNT_OF(lists); list++) {
        for (size_t i = 0; lists[list] && i < round->state.member_count; i++)
            message_free(lists[list][i]);
        free(lists[list]);
    }
    if (round->destination)
        round->coordinator->host->close_destination(round->destination);
    message_free(round->offers);
    buffer_free(&round->manifest);
    job_plan_unref(round->plan);
    round_state_free(&round->state);
    relay_groups_free(&round->relays);
    buffer_free(&round->used);
    free(round->path);
    free(round);
}

/* Names the ranks that have not connected. If all have, it names the `late` ranks that a member has
 * reported, or without those the ranks of the members that have not joined. */
static void blame_absent(struct coordinator_round *round, const uint32_t *late, size_t late_count,
                         struct error *err) {
    const struct coordinator *coordinator = round->coordinator;
    bool connected = coordinator_has_all_ranks(coordinator);
    vec_u32 absent = {0};
    for (uint32_t rank = 0; !(connected && late_count) && rank < coordinator->world_size; rank++) {
        uint32_t member = coordinator->member_of_rank[rank];
        bool is_absent =
            connected ? !round_state_has(&round->state, member, EVENT_JOINED) : member == NO_INDEX;
        if (is_absent && !vec_push(&absent, rank))
            break;
    }
    const uint32_t *ranks = absent.count ? absent.at : late;
    size_t count = absent.count ? absent.count : late_count;
    uint32_t member =
        count && *ranks < coordinator->world_size ? coordinator->member_of_rank[*ranks] : NO_INDEX;
    bool located = member != NO_INDEX && coordinator->members.count > 1;
    error_format(err, -ETIMEDOUT, 0,
                 "%s%s%s%s did not %s within %s; every rank must call each save and load, or raise "
                 "DCPD_TIMEOUT",
                 show_ranks(ranks, count).text, located ? " (first on node " : "",
                 located ? coordinator->members.at[member].node : "", located ? ")" : "",
                 connected ? "call" : "connect and call",
                 show_duration(coordinator->timeout_ms).text);
    round->missed = round->path;
    vec_free(&absent);
}

static void explain_timeout(struct coordinator_round *round) {
    const struct coordinator *coordinator = round->coordinator;
    struct shown time = show_duration(coordinator->timeout_ms);
    if (round->state.failed_in == ROUND_GATHERING)
        blame_absent(round, NULL, 0, &round->error);
    else if (round->destination && coordinator->host->export_progress(round->destination).total)
        error_format(&round->error, -ETIMEDOUT, 0,
                     "the checkpoint is durable, but its export made no progress for %s; check the "
                     "storage, or raise DCPD_TIMEOUT",
                     time.text);
    else if (round->state.failed_in == ROUND_COMMITTING)
        error_format(&round->error, -ETIMEDOUT, 0,
                     "storage did not finish the commit within %s, so the folder holds either the "
                     "old checkpoint or the new one; check the storage, or raise DCPD_TIMEOUT",
                     time.text);
    else
        error_format(&round->error, -ETIMEDOUT, 0,
                     "planning did not finish within %s; check the storage, or raise DCPD_TIMEOUT",
                     time.text);
}

/* Without a `cause`, the round has timed out. */
static void abort_round(struct coordinator_round *round, const struct error *cause) {
    if (round->destination)
        round->coordinator->host->cancel_export(round->destination);
    if (cause)
        round->error = *cause;
    else
        explain_timeout(round);
    send_abort(round);
}

void coordinator_round_step(struct coordinator_round *round, enum round_event_kind kind,
                            uint32_t member, const struct error *cause) {
    struct coordinator *coordinator = round->coordinator;
    struct round_event event = {kind, member, coordinator->host->now_ms()};
    unsigned actions = round_state_step(&round->state, &event);
    if (actions & ACTION_SEND_PLAN)
        send_plan(round);
    if (actions & ACTION_SEND_ALL_READY)
        send_all_ready(round);
    if (actions & ACTION_SEND_ABORT)
        abort_round(round, cause);
    if (actions & ACTION_SEND_END && round->state.failed)
        send_failure(round, NULL);
    else if (actions & ACTION_SEND_END)
        send_success(round);

    if (actions & ACTION_PLAN)
        task_plan(round);
    else if (actions & ACTION_COMMIT)
        task_commit(round);
    /* Until every rank has connected, a failed round is kept for the members that are yet to come.
     */
    else if (round->state.phase == ROUND_OVER && !round->working &&
             coordinator_has_all_ranks(coordinator))
        coordinator_round_free(round);
    if (actions & ACTION_SEND_END)
        snapshot_policy_advance(coordinator);
}

static struct coordinator_round *open_round(struct coordinator *coordinator, uint64_t sequence,
                                            bool is_load, ProtobufCBinaryData path) {
    coordinator->next_sequence = sequence + 1;
    struct coordinator_round *round = calloc(1, sizeof *round);
    if (!round || !round_state_init(&round->state, is_load, (uint32_t)coordinator->members.count,
                                    coordinator->timeout_ms, coordinator->host->now_ms())) {
        struct error err;
        (void)error_memory(&err);
        send_refusal(coordinator, NULL, sequence, &err);
        free(round);
        return NULL;
    }
    round->coordinator = coordinator;
    round->sequence = sequence;
    /* In a broken job the round is bound to fail, and must not wait for a lost member to stop. */
    for (uint32_t i = 0; coordinator->broken.code && i < coordinator->members.count; i++)
        if (coordinator->members.at[i].lost)
            round_state_step(&round->state, &(struct round_event){EVENT_STOPPED, i, 0});
    if (path.len)
        round->path = strndup((const char *)path.data, path.len);
    TAILQ_INSERT_TAIL(&coordinator->rounds, round, link);
    return round;
}

/* A rank calls only once its last call is staged or over, so rounds open in order. A sequence that
 * is neither open nor new therefore belongs to a round that is over. */
static struct coordinator_round *find_or_open(struct coordinator *coordinator,
                                              const Pb__Report *report) {
    struct coordinator_round *round;
    TAILQ_FOREACH(round, &coordinator->rounds, link)
        if (round->sequence == report->sequence)
            return round;
    if (report->sequence < coordinator->next_sequence || report->sequence == UINT64_MAX)
        return NULL;
    switch (report->body_case) {
    case PB__REPORT__BODY_JOINED:
        return open_round(coordinator, report->sequence, report->joined->is_load,
                          report->joined->path);
    case PB__REPORT__BODY_LATE:
        return open_round(coordinator, report->sequence, false, report->late->path);
    case PB__REPORT__BODY_FAILED:
        return open_round(coordinator, report->sequence, false, (ProtobufCBinaryData){0});
    default:
        return NULL;
    }
}

static int check_join(const struct coordinator_round *round, const struct member_record *member,
                      const Pb__Joined *joined, struct error *err) {
    const struct coordinator *coordinator = round->coordinator;
    if (round->sequence >= coordinator->broken_from)
        return error_copy(err, &coordinator->broken);
    if (member->position == NO_INDEX || (!joined->is_load && !member->layout))
        return error_set(err, -EBADMSG, "node %s joined out of order", member->node);
    if (joined->is_load != round->state.is_load)
        return error_set(err, -EINVAL,
                         "node %s called a %s while another called a %s; every rank must make the "
                         "same calls",
                         member->node, joined->is_load ? "load" : "save",
                         joined->is_load ? "save" : "load");
    if (round->has_joiner &&
        !root_calls_agree(joined->root ? joined->root->call : NULL, round->call))
        return error_set(err, -EINVAL,
                         "node %s is at another step than the others; every rank must make the "
                         "same calls",
                         member->node);
    if ((joined->root && !joined->root->call) || member->position >= round->state.member_count)
        return error_set(err, -EBADMSG, "node %s joined out of order", member->node);
    return 0;
}

/* Sets *list to the list in which the report is to be kept, if it is needed later. */
static int accept_join(struct coordinator_round *round, const struct member_record *member,
                       const Pb__Joined *joined, Pb__Report ***list, struct error *err) {
    int r = check_join(round, member, joined, err);
    if (r < 0 || round->state.phase != ROUND_GATHERING)
        return r;
    if ((joined->root || !joined->is_load) && !round->joined) {
        if (!(round->joined = new_array(round->state.member_count, sizeof *round->joined)))
            return error_memory(err);
        round->call = joined->root ? joined->root->call : NULL;
    }
    checkpoint_id_read(&round->id, from_binary(joined->snapshot_id));
    round->has_joiner = true;
    *list = round->joined;
    return 0;
}

/* Keeps a report for the round's later phases, or else frees it. */
static void keep_report(const struct coordinator_round *round, Pb__Report **list, uint32_t position,
                        Pb__Report *report) {
    bool expected = list == round->joined || round->state.phase == ROUND_COPYING ||
                    round->state.phase == ROUND_FINISHING;
    if (expected && list && !list[position])
        list[position] = report;
    else
        message_free(report);
}

/* If memory runs out, no rank is told of unused keys. */
static void add_used(struct buffer *all, struct span used) {
    for (size_t i = 0; i < MIN(all->count, used.size); i++)
        all->at[i] |= used.data[i];
    if (used.size > all->count)
        buffer_add(all, used.data + all->count, used.size - all->count);
}

/* Takes a report that moves the round on. `err` is set if the report's layout was malformed. */
static void step_by_report(struct coordinator_round *round, uint32_t number, Pb__Report *report,
                           struct error *err) {
    const struct coordinator *coordinator = round->coordinator;
    const struct member_record *member = &coordinator->members.at[number];
    enum round_event_kind kind = EVENT_FAILED;
    Pb__Report **list = NULL;
    switch (report->body_case) {
    case PB__REPORT__BODY_JOINED:
        if (!err->code && accept_join(round, member, report->joined, &list, err) == 0)
            kind = EVENT_JOINED;
        break;
    case PB__REPORT__BODY_READY:
    case PB__REPORT__BODY_FINISHED:
        if (round->state.phase <= ROUND_PLANNING) {
            error_format(err, -EBADMSG, 0, "node %s reported out of order", member->node);
            break;
        }
        kind = report->body_case == PB__REPORT__BODY_READY ? EVENT_READY : EVENT_FINISHED;
        list = kind == EVENT_READY ? round->ready : round->finished;
        if (kind == EVENT_READY)
            add_used(&round->used, from_binary(report->ready->used));
        break;
    case PB__REPORT__BODY_STOPPED:
        kind = EVENT_STOPPED;
        break;
    case PB__REPORT__BODY_LATE:
        if (!round->state.failed)
            blame_absent(round, report->late->ranks, report->late->n_ranks, err);
        break;
    default:
        error_from_message(report->failed, err);
        if (coordinator->members.count > 1 &&
            strcmp(err->message, coordinator->broken.message) != 0)
            error_prefix(err, "node %s", member->node);
    }
    keep_report(round, list, member->position, report);
    coordinator_round_step(round, kind, number, err);
}

void rounds_receive(struct coordinator *coordinator, uint32_t number, Pb__Report *report) {
    struct member_record *member = &coordinator->members.at[number];
    bool joins = report->body_case == PB__REPORT__BODY_JOINED;
    struct error err = {0};
    /* A layout is kept even if its round is over, since the member will not send it again. */
    if (joins && report->joined->layout.len) {
        shared_layout_unref(member->layout);
        member->layout = NULL;
        shared_layout_unpack(from_binary(report->joined->layout), &member->layout, &err);
        /* The round keeps the report for its digests, and has no use for these bytes. */
        free(report->joined->layout.data);
        report->joined->layout = (ProtobufCBinaryData){0};
    }
    struct coordinator_round *round = find_or_open(coordinator, report);
    if (!round) {
        error_format(&err, -EBADMSG, 0, "node %s joined out of order", member->node);
        if (joins)
            send_refusal(coordinator, member, report->sequence, &err);
    } else if (report->body_case == PB__REPORT__BODY_RELAY_ID) {
        send_relay_id(round, member, report->relay_id);
    } else if (report->body_case == PB__REPORT__BODY_COMMIT_BEGUN) {
        if (!round->state.failed)
            send_order(coordinator, NULL,
                       ORDER(round->sequence, COMMIT_BEGUN, commit_begun, EMPTY_BODY));
    } else {
        step_by_report(round, number, report, &err);
        return;
    }
    message_free(report);
}
