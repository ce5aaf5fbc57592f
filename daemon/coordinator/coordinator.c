#include "common/base/machine.h"
#include "daemon/coordinator/internal.h"

struct coordinator *coordinator_new(const struct coordinator_host *host, void *context,
                                    uint64_t daemon_id, uint32_t world_size, uint64_t timeout_ms) {
    struct coordinator *coordinator = malloc(sizeof *coordinator);
    uint32_t *seats = new_array(world_size, sizeof *seats);
    if (!coordinator || !seats) {
        free(coordinator);
        free(seats);
        return NULL;
    }
    memset(seats, 0xff, world_size * sizeof *seats);
    *coordinator = (struct coordinator){.host = host,
                                        .context = context,
                                        .first_id = {daemon_id, random_u64() << 32},
                                        .timeout_ms = timeout_ms,
                                        .world_size = world_size,
                                        .seats = seats,
                                        .broken_from = UINT64_MAX};
    TAILQ_INIT(&coordinator->agendas);
    ledger_reset(&coordinator->ledger);
    return coordinator;
}

static void agenda_free(struct agenda *agenda) {
    TAILQ_REMOVE(&agenda->coordinator->agendas, agenda, link);
    Pb__Report **lists[] = {agenda->joined, agenda->ready, agenda->finished};
    for (size_t list = 0; list < COUNT_OF(lists); list++) {
        for (size_t i = 0; lists[list] && i < agenda->round.member_count; i++)
            message_free(lists[list][i]);
        free(lists[list]);
    }
    message_free(agenda->offers);
    buffer_free(&agenda->manifest);
    job_plan_unref(agenda->plan);
    round_free(&agenda->round);
    relay_groups_free(&agenda->relays);
    buffer_free(&agenda->used);
    export_free(agenda->destination.export);
    free(agenda->path);
    free(agenda);
}

/* Names the ranks that are not seated; or else `known`; or else those of members that have not
 * joined. */
static void blame_absent(struct agenda *agenda, const uint32_t *known, size_t known_count,
                         struct error *err) {
    const struct coordinator *coordinator = agenda->coordinator;
    bool complete = coordinator_complete(coordinator);
    vec_u32 absent = {0};
    for (uint32_t rank = 0; !(complete && known_count) && rank < coordinator->world_size; rank++) {
        uint32_t member = coordinator->seats[rank];
        if ((complete ? !round_has(&agenda->round, member, EVENT_JOINED) : member == NO_INDEX) &&
            !vec_push(&absent, rank))
            break;
    }
    const uint32_t *ranks = absent.count ? absent.at : known;
    size_t count = absent.count ? absent.count : known_count;
    uint32_t member =
        count && *ranks < coordinator->world_size ? coordinator->seats[*ranks] : NO_INDEX;
    bool located = member != NO_INDEX && coordinator->members.count > 1;
    error_format(err, -ETIMEDOUT, 0,
                 "%s%s%s%s did not %s within %s; every rank must call each save and load, or raise "
                 "DCPD_TIMEOUT",
                 show_ranks(ranks, count).text, located ? " (first on node " : "",
                 located ? coordinator->members.at[member].node : "", located ? ")" : "",
                 complete ? "call" : "connect and call",
                 show_duration(coordinator->timeout_ms).text);
    agenda->missed = agenda->path;
    vec_free(&absent);
}

static void explain_timeout(struct agenda *agenda) {
    struct shown time = show_duration(agenda->coordinator->timeout_ms);
    if (agenda->round.failed_in == ROUND_GATHERING)
        blame_absent(agenda, NULL, 0, &agenda->error);
    else if (agenda->destination.export && agenda->destination.export->total)
        error_format(&agenda->error, -ETIMEDOUT, 0,
                     "the checkpoint is durable, but its export made no progress for %s; check the "
                     "storage, or raise DCPD_TIMEOUT",
                     time.text);
    else if (agenda->round.failed_in == ROUND_COMMITTING)
        error_format(&agenda->error, -ETIMEDOUT, 0,
                     "storage did not finish the commit within %s, so the folder holds either the "
                     "old checkpoint or the new one; check the storage, or raise DCPD_TIMEOUT",
                     time.text);
    else
        error_format(&agenda->error, -ETIMEDOUT, 0,
                     "planning did not finish within %s; check the storage, or raise DCPD_TIMEOUT",
                     time.text);
}

void agenda_step(struct agenda *agenda, enum round_event_kind kind, uint32_t member,
                 const struct error *cause) {
    struct coordinator *coordinator = agenda->coordinator;
    struct round_event event = {kind, member, coordinator->host->now(coordinator->context)};
    unsigned actions = round_step(&agenda->round, &event);
    if (actions & ACTION_SEND_PLAN)
        agenda_send_plan(agenda);
    if (actions & ACTION_SEND_ALL_READY)
        agenda_send_all_ready(agenda);
    if (actions & ACTION_SEND_ABORT) {
        if (agenda->destination.export)
            agenda->destination.export->cancelled = true;
        if (cause)
            agenda->error = *cause;
        else
            explain_timeout(agenda);
        agenda_announce(agenda, NULL, PB__ORDER__KIND__ABORT);
    }
    if (actions & ACTION_SEND_END && agenda->round.failed)
        agenda_announce(agenda, NULL, PB__ORDER__KIND__END);
    else if (actions & ACTION_SEND_END)
        agenda_send_success(agenda);

    if (actions & ACTION_PLAN)
        agenda_plan(agenda);
    else if (actions & ACTION_COMMIT)
        agenda_commit(agenda);
    /* Until every rank is seated, a failed round is kept for the members that are yet to come. */
    else if (agenda->round.phase == ROUND_OVER && !agenda->working &&
             coordinator_complete(coordinator))
        agenda_free(agenda);
    if (actions & ACTION_SEND_END)
        ledger_advance(coordinator);
}

static void break_job(struct coordinator *coordinator, uint64_t from, bool rejoin,
                      const struct error *cause) {
    hold_fail(coordinator, cause);
    if (from >= coordinator->broken_from && rejoin <= coordinator->rejoin)
        return;
    coordinator->broken_from = from = MIN(from, coordinator->broken_from);
    coordinator->rejoin |= rejoin;
    coordinator->broken = *cause;
    coordinator_order(coordinator, NULL, PB__ORDER__KIND__BROKEN, from, cause, NULL);
    struct agenda *agenda, *next;
    TAILQ_FOREACH_SAFE(agenda, &coordinator->agendas, link, next)
        if (agenda->sequence >= from)
            agenda_step(agenda, EVENT_FAILED, NO_INDEX, cause);
}

uint32_t coordinator_add_member(struct coordinator *coordinator, const char *node, void *peer) {
    struct member member = {.node = strdup(node), .peer = peer, .position = NO_INDEX};
    if (!member.node || coordinator_complete(coordinator) ||
        !vec_push(&coordinator->members, member)) {
        free(member.node);
        return NO_INDEX;
    }
    const struct agenda *agenda;
    TAILQ_FOREACH(agenda, &coordinator->agendas, link)
        if (agenda->round.phase == ROUND_OVER)
            agenda_announce(agenda, &member, PB__ORDER__KIND__END);
    if (coordinator->broken_from != UINT64_MAX)
        coordinator_order(coordinator, &member, PB__ORDER__KIND__BROKEN, coordinator->broken_from,
                          &coordinator->broken, NULL);
    return (uint32_t)coordinator->members.count - 1;
}

bool coordinator_list_members(const struct coordinator *coordinator, vec_members *members) {
    bool ok = true;
    for (size_t i = 0; ok && i < coordinator->members.count; i++) {
        const struct member *member = &coordinator->members.at[i];
        ok = vec_push(members, (struct member_summary){member->node, member->ranks, member->lost});
    }
    return ok;
}

static void seat(struct coordinator *coordinator, uint32_t member, const Pb__Report *report) {
    struct error err;
    for (size_t i = 0; i < report->n_ranks; i++) {
        uint32_t rank = report->ranks[i];
        if (rank >= coordinator->world_size || coordinator->seats[rank] != NO_INDEX) {
            error_format(&err, -EINVAL, 0,
                         "node %s claims rank %u, which is taken or outside the job's %u ranks",
                         coordinator->members.at[member].node, rank, coordinator->world_size);
            break_job(coordinator, coordinator->next_sequence, report->rejoining, &err);
            return;
        }
        coordinator->first_sequence = MAX(coordinator->first_sequence, report->sequence);
        coordinator->seats[rank] = member;
        coordinator->members.at[member].ranks++;
        coordinator->seated++;
    }
    if (!report->n_ranks || coordinator->seated < coordinator->world_size)
        return;
    uint32_t position = 0;
    for (uint32_t rank = 0; rank < coordinator->world_size; rank++) {
        struct member *holder = &coordinator->members.at[coordinator->seats[rank]];
        if (holder->position == NO_INDEX)
            holder->position = position++;
    }
    if (position < coordinator->members.count) {
        error_format(&err, -EINVAL, 0, "a node joined the job without a rank of its own");
        break_job(coordinator, coordinator->next_sequence, false, &err);
        return;
    }
    coordinator->next_sequence = MAX(coordinator->next_sequence, coordinator->first_sequence);
    coordinator_order(coordinator, NULL, PB__ORDER__KIND__COMPLETE, coordinator->first_sequence,
                      NULL, NULL);
}

/* A rank calls only once its last call is staged or over, so rounds open in order, and a sequence
 * that is neither open nor new belongs to a round that is over. */
static struct agenda *find_or_open(struct coordinator *coordinator, const Pb__Report *report) {
    struct agenda *agenda;
    TAILQ_FOREACH(agenda, &coordinator->agendas, link)
        if (agenda->sequence == report->sequence)
            return agenda;
    bool opens = report->kind == PB__REPORT__KIND__JOINED ||
                 report->kind == PB__REPORT__KIND__FAILED || report->kind == PB__REPORT__KIND__LATE;
    if (!opens || report->sequence < coordinator->next_sequence || report->sequence == UINT64_MAX)
        return NULL;
    coordinator->next_sequence = report->sequence + 1;
    agenda = calloc(1, sizeof *agenda);
    if (!agenda ||
        !round_init(&agenda->round, report->is_load, (uint32_t)coordinator->members.count,
                    coordinator->timeout_ms, coordinator->host->now(coordinator->context))) {
        struct error err;
        (void)error_memory(&err);
        coordinator_order(coordinator, NULL, PB__ORDER__KIND__END, report->sequence, &err, NULL);
        free(agenda);
        return NULL;
    }
    agenda->coordinator = coordinator;
    agenda->sequence = report->sequence;
    /* The round has failed or will, and must not wait for a member that is gone to stop. */
    for (uint32_t i = 0; coordinator->broken.code && i < coordinator->members.count; i++)
        if (coordinator->members.at[i].lost)
            round_step(&agenda->round, &(struct round_event){EVENT_STOPPED, i, 0});
    if (report->path.len)
        agenda->path = strndup((const char *)report->path.data, report->path.len);
    TAILQ_INSERT_TAIL(&coordinator->agendas, agenda, link);
    return agenda;
}

static int check_join(const struct agenda *agenda, const struct member *member,
                      const Pb__Report *report, struct error *err) {
    const struct coordinator *coordinator = agenda->coordinator;
    if (agenda->sequence >= coordinator->broken_from) {
        *err = coordinator->broken;
        return err->code;
    }
    if (member->position == NO_INDEX || (!report->is_load && !member->layout))
        return error_set(err, -EBADMSG, "node %s joined out of turn", member->node);
    if (report->is_load != agenda->round.is_load)
        return error_set(err, -EINVAL,
                         "node %s called a %s while another called a %s; every rank must make the "
                         "same calls",
                         member->node, report->is_load ? "load" : "save",
                         report->is_load ? "save" : "load");
    if (agenda->called && !root_calls_agree(report->root ? report->root->call : NULL, agenda->call))
        return error_set(err, -EINVAL,
                         "node %s is at another step than the others; every rank must make the "
                         "same calls",
                         member->node);
    if ((report->root && !report->root->call) || member->position >= agenda->round.member_count)
        return error_set(err, -EBADMSG, "node %s joined out of turn", member->node);
    return 0;
}

/* Sets *kept to the list that the report belongs in, if it is needed later. */
static int take_join(struct agenda *agenda, const struct member *member, const Pb__Report *report,
                     Pb__Report ***kept, struct error *err) {
    int r = check_join(agenda, member, report, err);
    if (r < 0 || agenda->round.phase != ROUND_GATHERING)
        return r;
    if ((report->root || !report->is_load) && !agenda->joined) {
        if (!(agenda->joined = new_array(agenda->round.member_count, sizeof *agenda->joined)))
            return error_memory(err);
        agenda->call = report->root ? report->root->call : NULL;
    }
    checkpoint_id_read(&agenda->id, from_binary(report->checkpoint_id));
    agenda->called = true;
    *kept = agenda->joined;
    return 0;
}

/* Keeps a report for the round's later steps, or else frees it. */
static void keep(const struct agenda *agenda, Pb__Report **kept, uint32_t position,
                 Pb__Report *report) {
    bool expected = kept == agenda->joined || agenda->round.phase == ROUND_COPYING ||
                    agenda->round.phase == ROUND_FINISHING;
    if (expected && kept && !kept[position])
        kept[position] = report;
    else
        message_free(report);
}

/* Without memory for it, no rank is told of unused keys. */
static void add_used(struct buffer *all, struct span used) {
    for (size_t i = 0; i < MIN(all->count, used.size); i++)
        all->at[i] |= used.data[i];
    if (used.size > all->count)
        buffer_add(all, used.data + all->count, used.size - all->count);
}

static void report_on_round(struct coordinator *coordinator, uint32_t index, Pb__Report *report) {
    struct member *member = &coordinator->members.at[index];
    struct error err = {0};
    /* Kept even if the round is over: the member will not send it again. */
    if (report->kind == PB__REPORT__KIND__JOINED && report->layout.len) {
        shared_layout_unref(member->layout);
        member->layout = NULL;
        shared_layout_unpack(from_binary(report->layout), &member->layout, &err);
    }
    struct agenda *agenda = find_or_open(coordinator, report);
    if (agenda && report->kind == PB__REPORT__KIND__INVITE)
        agenda_pass_invitation(agenda, member, report);
    if (agenda && report->kind == PB__REPORT__KIND__BEGUN && !agenda->round.failed)
        agenda_announce(agenda, NULL, PB__ORDER__KIND__BEGUN);
    if (!agenda && report->kind == PB__REPORT__KIND__JOINED) {
        error_format(&err, -EBADMSG, 0, "node %s joined out of turn", member->node);
        coordinator_order(coordinator, member, PB__ORDER__KIND__END, report->sequence, &err, NULL);
    }
    if (!agenda || report->kind == PB__REPORT__KIND__INVITE ||
        report->kind == PB__REPORT__KIND__BEGUN) {
        message_free(report);
        return;
    }
    enum round_event_kind kind = EVENT_FAILED;
    Pb__Report **kept = NULL;
    switch (report->kind) {
    case PB__REPORT__KIND__JOINED:
        if (!err.code && take_join(agenda, member, report, &kept, &err) == 0)
            kind = EVENT_JOINED;
        break;
    case PB__REPORT__KIND__READY:
    case PB__REPORT__KIND__FINISHED:
        if (agenda->round.phase <= ROUND_PLANNING) {
            error_format(&err, -EBADMSG, 0, "node %s reported out of turn", member->node);
            break;
        }
        kind = report->kind == PB__REPORT__KIND__READY ? EVENT_READY : EVENT_FINISHED;
        kept = kind == EVENT_READY ? agenda->ready : agenda->finished;
        add_used(&agenda->used, from_binary(report->used));
        break;
    case PB__REPORT__KIND__STOPPED:
        kind = EVENT_STOPPED;
        break;
    case PB__REPORT__KIND__LATE:
        if (!agenda->round.failed)
            blame_absent(agenda, report->ranks, report->n_ranks, &err);
        break;
    default:
        error_from_message(report->failure, &err);
        if (coordinator->members.count > 1 && strcmp(err.message, coordinator->broken.message) != 0)
            error_prefix(&err, "node %s", member->node);
    }
    keep(agenda, kept, member->position, report);
    agenda_step(agenda, kind, index, &err);
}

void coordinator_report(struct coordinator *coordinator, uint32_t member, Pb__Report *report) {
    struct error err;
    if (coordinator->members.at[member].lost) {
        message_free(report);
    } else if (report->kind == PB__REPORT__KIND__SEATED) {
        seat(coordinator, member, report);
        message_free(report);
    } else if (report->kind == PB__REPORT__KIND__LEFT) {
        error_from_message(report->failure, &err);
        if (coordinator->members.count > 1)
            error_prefix(&err, "node %s", coordinator->members.at[member].node);
        break_job(coordinator, report->sequence, report->rejoining, &err);
        message_free(report);
    } else if (report->kind == PB__REPORT__KIND__ASK || report->kind == PB__REPORT__KIND__HELD) {
        hold_report(coordinator, report);
        message_free(report);
    } else if (report->kind >= PB__REPORT__KIND__FLUSH && report->kind != PB__REPORT__KIND__BEGUN) {
        ledger_report(coordinator, &coordinator->members.at[member], report);
        message_free(report);
    } else {
        report_on_round(coordinator, member, report);
    }
}

void coordinator_lose(struct coordinator *coordinator, uint32_t member, const struct error *cause) {
    coordinator->members.at[member].lost = true;
    /* First, so that the members know why their rounds fail. */
    break_job(coordinator, coordinator->next_sequence, !coordinator->broken.code, cause);
    struct agenda *agenda, *next;
    TAILQ_FOREACH_SAFE(agenda, &coordinator->agendas, link, next)
        agenda_step(agenda, EVENT_LOST, member, cause);
    ledger_advance(coordinator);
}

bool coordinator_complete(const struct coordinator *coordinator) {
    return coordinator->seated == coordinator->world_size;
}

void coordinator_tick(struct coordinator *coordinator) {
    struct agenda *agenda, *next;
    TAILQ_FOREACH_SAFE(agenda, &coordinator->agendas, link, next) {
        uint64_t exported = agenda->destination.export ? agenda->destination.export->done : 0;
        bool moved = exported != agenda->exported;
        agenda->exported = exported;
        agenda_step(agenda, moved ? EVENT_PROGRESS : EVENT_TICK, NO_INDEX, NULL);
    }
    ledger_advance(coordinator);
}

bool coordinator_busy(const struct coordinator *coordinator) {
    const struct agenda *agenda;
    TAILQ_FOREACH(agenda, &coordinator->agendas, link)
        if (agenda->round.phase != ROUND_OVER || agenda->working)
            return true;
    return coordinator->hold.open || coordinator->ledger.flush_running;
}

void coordinator_free(struct coordinator *coordinator) {
    if (!coordinator)
        return;
    struct agenda *agenda, *next;
    TAILQ_FOREACH_SAFE(agenda, &coordinator->agendas, link, next)
        agenda_free(agenda);
    for (size_t i = 0; i < coordinator->members.count; i++) {
        free(coordinator->members.at[i].node);
        shared_layout_unref(coordinator->members.at[i].layout);
    }
    vec_free(&coordinator->members);
    job_plan_unref(coordinator->plan);
    ledger_reset(&coordinator->ledger);
    free(coordinator->seats);
    free(coordinator);
}
