/* The orders that the coordinator sends its members about the job and its rounds. */
#include "daemon/core/coordinator/internal.h"

void send_order(const struct coordinator *coordinator, const struct member_record *member,
                const Pb__Order *order) {
    const struct member_record *first = member ? member : coordinator->members.at;
    size_t count = member ? 1 : coordinator->members.count;
    for (size_t i = 0; first && i < count; i++)
        if (!first[i].lost)
            coordinator->host->send(coordinator->context, first[i].peer, order);
}

void send_broken(const struct coordinator *coordinator, const struct member_record *member) {
    Pb__Failure cause = error_to_message(&coordinator->broken);
    Pb__Broken broken = PB__BROKEN__INIT;
    broken.cause = &cause;
    broken.rejoin = coordinator->rejoin;
    send_order(coordinator, member, ORDER(coordinator->broken_from, BROKEN, broken, &broken));
}

void send_refusal(const struct coordinator *coordinator, const struct member_record *member,
                  uint64_t sequence, const struct error *cause) {
    Pb__Failure message = error_to_message(cause);
    Pb__RoundFailure failure = PB__ROUND_FAILURE__INIT;
    failure.cause = &message;
    send_order(coordinator, member, ORDER(sequence, FAILED, failed, &failure));
}

static Pb__RoundFailure failure_of(const struct coordinator_round *round, Pb__Failure *cause) {
    Pb__RoundFailure failure = PB__ROUND_FAILURE__INIT;
    *cause = error_to_message(&round->error);
    failure.cause = cause;
    if (round->missed)
        failure.missed_path = to_binary(span_of(round->path));
    return failure;
}

void send_abort(const struct coordinator_round *round) {
    Pb__Failure cause;
    Pb__RoundFailure failure = failure_of(round, &cause);
    send_order(round->coordinator, NULL, ORDER(round->sequence, ABORT, abort, &failure));
}

void send_failure(const struct coordinator_round *round, const struct member_record *member) {
    Pb__Failure cause;
    Pb__RoundFailure failure = failure_of(round, &cause);
    send_order(round->coordinator, member, ORDER(round->sequence, FAILED, failed, &failure));
}

void send_plan(const struct coordinator_round *round) {
    struct coordinator *coordinator = round->coordinator;
    for (size_t i = 0; i < coordinator->members.count; i++) {
        struct member_record *member = &coordinator->members.at[i];
        struct plan_message share;
        Pb__Plan plan = PB__PLAN__INIT;
        plan.checkpoint_id = to_binary(checkpoint_id_span(&round->id));
        plan.offers = round->offers;
        plan.servers = uses_snapshot_policy(round) ? coordinator->policy.servers : NULL;
        if (plan.servers)
            plan.servers->own = member->position;
        if (round->plan && member->plan_sent != coordinator->plan_serial) {
            job_plan_for_member(round->plan, member->position, &share);
            plan.save = &share.plan;
            member->plan_sent = coordinator->plan_serial;
        }
        send_order(coordinator, member, ORDER(round->sequence, PLAN, plan, &plan));
    }
}

static void choose_relays(struct coordinator_round *round) {
    size_t count = round->coordinator->members.count;
    const Pb__FileRanges **wanted = new_array(count, sizeof *wanted);
    for (size_t i = 0; wanted && i < count; i++)
        wanted[i] = round->ready[i] ? round->ready[i]->ready->wanted : NULL;
    if (wanted)
        relay_groups_choose(&round->relays, wanted, count);
    free(wanted);
}

/* Returns NULL if the member is in no relay. */
static const struct relay_place *relay_place_of(const struct coordinator_round *round,
                                                const struct member_record *member) {
    const struct relay_place *places = round->relays.places;
    return places && places[member->position].group != NO_INDEX ? &places[member->position] : NULL;
}

void send_all_ready(struct coordinator_round *round) {
    const struct coordinator *coordinator = round->coordinator;
    if (round->state.is_load)
        choose_relays(round);
    for (size_t i = 0; i < coordinator->members.count; i++) {
        const struct member_record *member = &coordinator->members.at[i];
        Pb__AllReady all_ready = PB__ALL_READY__INIT;
        all_ready.used = to_binary(buffer_span(&round->used));
        Pb__FileRanges shared = PB__FILE_RANGES__INIT;
        Pb__RelayRole role = PB__RELAY_ROLE__INIT;
        const struct relay_place *place = relay_place_of(round, member);
        if (place) {
            shared.words = round->relays.lists.at[place->list].at;
            shared.n_words = round->relays.lists.at[place->list].count;
            role.rank = place->rank;
            role.size = place->size;
            role.shared = &shared;
            all_ready.relay = &role;
        }
        send_order(coordinator, member, ORDER(round->sequence, ALL_READY, all_ready, &all_ready));
    }
}

void send_relay_id(const struct coordinator_round *round, const struct member_record *from,
                   Pb__RelayId *id) {
    const struct coordinator *coordinator = round->coordinator;
    const struct relay_place *sender = relay_place_of(round, from);
    for (size_t i = 0; sender && i < coordinator->members.count; i++) {
        const struct member_record *member = &coordinator->members.at[i];
        const struct relay_place *place = relay_place_of(round, member);
        if (place && place->group == sender->group)
            send_order(coordinator, member, ORDER(round->sequence, RELAY_ID, relay_id, id));
    }
}

static uint64_t bytes_saved(const struct coordinator_round *round) {
    uint64_t bytes = 0;
    for (size_t i = 0; round->finished && i < round->coordinator->members.count; i++) {
        const Pb__WrittenFiles *files = round->finished[i] ? round->finished[i]->finished : NULL;
        for (size_t f = 0; files && f < files->n_sizes; f++)
            bytes += files->sizes[f];
    }
    return bytes;
}

void send_success(struct coordinator_round *round) {
    struct coordinator *coordinator = round->coordinator;
    struct keep_message keep;
    struct buffer warnings = {0};
    Pb__RoundSuccess common = PB__ROUND_SUCCESS__INIT;
    common.bytes = bytes_saved(round);
    if (uses_snapshot_policy(round) && !round->state.is_load) {
        snapshot_policy_saved(round, &keep);
        common.keep = &keep.keep;
        common.skipped = round->call->action != PB__ROOT_CALL__ACTION__SAVE && !round->kept;
        warnings = coordinator->policy.warnings;
        coordinator->policy.warnings = (struct buffer){0};
    }
    for (size_t i = 0; i < coordinator->members.count; i++) {
        const struct member_record *member = &coordinator->members.at[i];
        Pb__RoundSuccess success = common;
        if (member->position == 0 && round->plan)
            success.differing = to_binary(buffer_span(&round->plan->differing_names));
        if (member->position == 0)
            success.warnings = to_binary(buffer_span(&warnings));
        send_order(coordinator, member, ORDER(round->sequence, SUCCEEDED, succeeded, &success));
    }
    buffer_free(&warnings);
}
