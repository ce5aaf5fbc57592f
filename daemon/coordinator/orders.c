/* What the coordinator tells its members. */
#include "daemon/coordinator/internal.h"

void coordinator_send(const struct coordinator *coordinator, const struct member *member,
                      const Pb__Order *order) {
    if (!member->lost)
        coordinator->host->send(coordinator->context, member->peer, order);
}

void coordinator_broadcast(const struct coordinator *coordinator, const Pb__Order *order) {
    for (size_t i = 0; i < coordinator->members.count; i++)
        coordinator_send(coordinator, &coordinator->members.at[i], order);
}

void coordinator_order(const struct coordinator *coordinator, const struct member *member,
                       Pb__Order__Kind kind, uint64_t sequence, const struct error *cause,
                       const char *missed_path) {
    Pb__Order order = PB__ORDER__INIT;
    Pb__Failure failure;
    order.kind = kind;
    order.sequence = sequence;
    order.rejoin = kind == PB__ORDER__KIND__BROKEN && coordinator->rejoin;
    if (cause) {
        failure = error_to_message(cause);
        order.failure = &failure;
    }
    if (missed_path)
        order.missed_path = to_binary(span_of(missed_path));
    if (member)
        coordinator_send(coordinator, member, &order);
    else
        coordinator_broadcast(coordinator, &order);
}

void agenda_announce(const struct agenda *agenda, const struct member *member,
                     Pb__Order__Kind kind) {
    coordinator_order(agenda->coordinator, member, kind, agenda->sequence,
                      agenda->round.failed ? &agenda->error : NULL,
                      agenda->missed ? agenda->path : NULL);
}

static void choose_relays(struct agenda *agenda) {
    size_t count = agenda->coordinator->members.count;
    const Pb__Stretches **wanted = new_array(count, sizeof *wanted);
    for (size_t i = 0; wanted && i < count; i++)
        wanted[i] = agenda->ready[i] ? agenda->ready[i]->wanted : NULL;
    if (wanted)
        relay_groups_choose(&agenda->relays, wanted, count);
    free(wanted);
}

/* NULL if it is in no relay. */
static const struct relay_seat *seat_of(const struct agenda *agenda, const struct member *member) {
    const struct relay_seat *seats = agenda->relays.seats;
    return seats && seats[member->position].group != NO_INDEX ? &seats[member->position] : NULL;
}

void agenda_send_all_ready(struct agenda *agenda) {
    const struct coordinator *coordinator = agenda->coordinator;
    if (agenda->round.is_load)
        choose_relays(agenda);
    for (size_t i = 0; i < coordinator->members.count; i++) {
        Pb__Order order = PB__ORDER__INIT;
        order.kind = PB__ORDER__KIND__ALL_READY;
        order.sequence = agenda->sequence;
        order.used = to_binary(buffer_span(&agenda->used));
        Pb__Stretches shared = PB__STRETCHES__INIT;
        Pb__RelayPart relay = PB__RELAY_PART__INIT;
        const struct relay_seat *seat = seat_of(agenda, &coordinator->members.at[i]);
        if (seat) {
            shared.words = agenda->relays.lists.at[seat->list].at;
            shared.n_words = agenda->relays.lists.at[seat->list].count;
            relay.rank = seat->rank;
            relay.size = seat->size;
            relay.shared = &shared;
            order.relay = &relay;
        }
        coordinator_send(coordinator, &coordinator->members.at[i], &order);
    }
}

void agenda_pass_invitation(const struct agenda *agenda, const struct member *from,
                            const Pb__Report *report) {
    const struct coordinator *coordinator = agenda->coordinator;
    const struct relay_seat *first = seat_of(agenda, from);
    Pb__Order order = PB__ORDER__INIT;
    order.kind = PB__ORDER__KIND__INVITE;
    order.sequence = agenda->sequence;
    order.invitation = report->invitation;
    for (size_t i = 0; first && i < coordinator->members.count; i++) {
        const struct relay_seat *seat = seat_of(agenda, &coordinator->members.at[i]);
        if (seat && seat->group == first->group)
            coordinator_send(coordinator, &coordinator->members.at[i], &order);
    }
}

static uint64_t bytes_saved(const struct agenda *agenda) {
    uint64_t bytes = 0;
    for (size_t i = 0; agenda->finished && i < agenda->coordinator->members.count; i++) {
        const Pb__WrittenFiles *files = agenda->finished[i] ? agenda->finished[i]->files : NULL;
        for (size_t f = 0; files && f < files->n_sizes; f++)
            bytes += files->sizes[f];
    }
    return bytes;
}

void agenda_send_success(struct agenda *agenda) {
    struct coordinator *coordinator = agenda->coordinator;
    struct keeping_message kept;
    bool saves_root = agenda->call && !agenda->call->reading && !agenda->round.is_load;
    struct buffer warnings = {0};
    uint64_t bytes = bytes_saved(agenda);
    if (saves_root) {
        ledger_saved(agenda, &kept);
        warnings = coordinator->ledger.warnings;
        coordinator->ledger.warnings = (struct buffer){0};
    }
    for (size_t i = 0; i < coordinator->members.count; i++) {
        Pb__Order order = PB__ORDER__INIT;
        order.kind = PB__ORDER__KIND__END;
        order.sequence = agenda->sequence;
        order.bytes = bytes;
        if (saves_root) {
            order.keeping = &kept.keeping;
            order.skipped = agenda->call->action != PB__ROOT_CALL__ACTION__SAVE && !agenda->held;
        }
        if (coordinator->members.at[i].position == 0) {
            if (agenda->plan)
                order.differing = to_binary(buffer_span(&agenda->plan->differing_names));
            order.warnings = to_binary(buffer_span(&warnings));
        }
        coordinator_send(coordinator, &coordinator->members.at[i], &order);
    }
    buffer_free(&warnings);
}

void agenda_send_plan(const struct agenda *agenda) {
    struct coordinator *coordinator = agenda->coordinator;
    for (size_t i = 0; i < coordinator->members.count; i++) {
        struct member *member = &coordinator->members.at[i];
        struct part_message part;
        Pb__Order order = PB__ORDER__INIT;
        order.kind = PB__ORDER__KIND__PLAN;
        order.sequence = agenda->sequence;
        order.checkpoint_id = to_binary(checkpoint_id_span(&agenda->id));
        order.offers = agenda->offers;
        if ((order.roster =
                 agenda->call && !agenda->call->reading ? coordinator->ledger.roster : NULL))
            order.roster->own = member->position;
        if (agenda->plan && member->plan_sent != coordinator->plan_serial) {
            job_plan_part(agenda->plan, member->position, &part);
            order.plan = &part.part;
            member->plan_sent = coordinator->plan_serial;
        }
        coordinator_send(coordinator, member, &order);
    }
}
