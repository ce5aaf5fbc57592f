#include <openssl/rand.h>

#include "daemon/coordinator/internal.h"

enum {
    KEY_SIZE = 32,
    RETRY_MS = 2000,
};

void ledger_reset(struct ledger *ledger) {
    message_free(ledger->roster);
    buffer_free(&ledger->warnings);
    *ledger = (struct ledger){.newest = NO_STEP,
                              .flushing = NO_STEP,
                              .copying = NO_STEP,
                              .replicated = NO_STEP,
                              .inherited = true};
}

static int make_roster(const struct agenda *agenda, Pb__Roster **out, struct error *err) {
    const struct coordinator *coordinator = agenda->coordinator;
    size_t count = coordinator->members.count;
    uint8_t key[KEY_SIZE];
    Pb__Roster roster = PB__ROSTER__INIT;
    roster.n_hosts = roster.n_ports = count;
    roster.hosts = new_array(count, sizeof *roster.hosts);
    roster.ports = new_array(count, sizeof *roster.ports);
    roster.key = (ProtobufCBinaryData){sizeof key, key};
    roster.plain = true;
    bool ok = roster.hosts && roster.ports && RAND_bytes(key, sizeof key) == 1;
    for (size_t i = 0; ok && i < count; i++) {
        const struct member *member = &coordinator->members.at[i];
        const Pb__RootJoin *join = agenda->joined[member->position]->root;
        const char *seen =
            member->position ? coordinator->host->locate(coordinator->context, member->peer) : "";
        roster.hosts[member->position] = *join->host ? join->host : (char *)seen;
        roster.ports[member->position] = join->port;
        roster.plain &= join->plain;
    }
    *out = ok ? message_copy(&roster) : NULL;
    free(roster.hosts);
    free(roster.ports);
    return *out ? 0 : error_memory(err);
}

int ledger_plan(struct agenda *agenda, struct error *err) {
    struct coordinator *coordinator = agenda->coordinator;
    struct ledger *ledger = &coordinator->ledger;
    bool roster_due = !ledger->open;
    for (size_t i = 0; i < coordinator->members.count; i++)
        roster_due |= agenda->joined[i]->root->needs_roster;
    ledger->open = true;
    ledger->options = root_options_of(agenda->joined[0]->root->options);
    if (agenda->call->action == PB__ROOT_CALL__ACTION__ADOPT) {
        ledger->newest = ledger->copying = ledger->replicated = NO_STEP;
        ledger->inherited = true;
    }
    message_free(ledger->roster);
    ledger->roster = NULL;
    return roster_due ? make_roster(agenda, &ledger->roster, err) : 0;
}

static void warn_once(struct ledger *ledger, bool *warned, const char *start,
                      const struct error *cause) {
    if (!*warned) {
        buffer_print(&ledger->warnings, "%s: %s", start, cause->message);
        buffer_add(&ledger->warnings, "", 1);
    }
    *warned = true;
}

/* A node holds the snapshot that is replicated, the one that is on its way and the next; and of the
 * first two, the replicas as well. */
static int check_room(const struct agenda *agenda, uint32_t replicas, struct error *err) {
    const struct coordinator *coordinator = agenda->coordinator;
    size_t count = coordinator->members.count;
    for (size_t i = 0; replicas && i < count; i++) {
        const struct member *member = &coordinator->members.at[i];
        const Pb__Report *own = agenda->ready[member->position];
        uint64_t needed = 3 * own->size;
        for (size_t back = 1; back <= replicas; back++)
            needed += 2 * agenda->ready[(member->position + count - back) % count]->size;
        if (needed > own->memory_limit)
            return error_set(
                err, -ENOMEM,
                "with replicas, node %s needs %s of memory for snapshots and may use "
                "%s; raise --memory (DCPD_MEMORY) or free some, or ask for no replicas",
                member->node, show_size(needed).text, show_size(own->memory_limit).text);
    }
    return 0;
}

int ledger_check_room(struct agenda *agenda, struct error *err) {
    struct ledger *ledger = &agenda->coordinator->ledger;
    int32_t asked = ledger->options.replicas;
    uint32_t replicas =
        MIN(asked < 0 ? 1 : (uint32_t)asked, (uint32_t)agenda->coordinator->members.count - 1);
    int r = check_room(agenda, replicas, err);
    ledger->replicas = r < 0 ? 0 : replicas;
    if (r < 0 && asked < 0)
        warn_once(ledger, &ledger->warned_of_room, "snapshots are not replicated", err);
    return asked < 0 || agenda->call->action == PB__ROOT_CALL__ACTION__SAVE ? 0 : r;
}

static bool copy_is_due(const struct coordinator *coordinator) {
    const struct ledger *ledger = &coordinator->ledger;
    return ledger->replicas && ledger->copying.step < 0 && ledger->newest.step >= 0 &&
           !step_is(ledger->newest, ledger->replicated) && !ledger->closing &&
           !coordinator->broken.code &&
           coordinator->host->now(coordinator->context) >= ledger->retry_ms;
}

/* Starts the next replication if that is due. */
static void describe(struct coordinator *coordinator, struct step_id ended, struct step_id durable,
                     struct keeping_message *message) {
    struct ledger *ledger = &coordinator->ledger;
    bool starts = copy_is_due(coordinator);
    if (starts) {
        ledger->copying = ledger->newest;
        ledger->copies_due = coordinator->members.count;
        ledger->copy_failed = false;
    }
    *message = (struct keeping_message){.keeping = PB__KEEPING__INIT,
                                        .ids = {ledger->newest, ledger->flushing, ledger->copying,
                                                ledger->replicated, ended, durable}};
    for (size_t i = 0; i < COUNT_OF(message->ids); i++)
        message->steps[i] = step_to_message(&message->ids[i]);
    for (size_t i = 0; i < COUNT_OF(message->kept); i++)
        message->kept[i] = &message->steps[i];
    Pb__Keeping *keeping = &message->keeping;
    keeping->kept = message->kept;
    keeping->n_kept = COUNT_OF(message->kept);
    keeping->inherited = ledger->inherited;
    keeping->copy = starts ? &message->steps[2] : NULL;
    keeping->replicas = ledger->replicas;
    keeping->replicated = &message->steps[3];
    keeping->ended = &message->steps[4];
    keeping->durable = durable.step >= 0 ? &message->steps[5] : NULL;
}

static void announce(struct coordinator *coordinator, struct step_id durable) {
    struct keeping_message message;
    describe(coordinator, NO_STEP, durable, &message);
    Pb__Order order = PB__ORDER__INIT;
    order.kind = PB__ORDER__KIND__KEEP;
    order.keeping = &message.keeping;
    coordinator_broadcast(coordinator, &order);
}

/* What was saved before a durable step is of no more use. */
static void note_durable(struct ledger *ledger, uint64_t save) {
    ledger->last_durable = MAX(ledger->last_durable, save);
    if (ledger->newest.id.save < save)
        ledger->newest = NO_STEP;
    if (ledger->replicated.id.save < save)
        ledger->replicated = NO_STEP;
    ledger->inherited = false;
}

void ledger_saved(struct agenda *agenda, struct keeping_message *message) {
    struct ledger *ledger = &agenda->coordinator->ledger;
    struct step_id step = {agenda->call->step, agenda->id};
    bool durable = agenda->call->action == PB__ROOT_CALL__ACTION__SAVE;
    if (durable)
        note_durable(ledger, step.id.save);
    /* A slow save may end after the snapshots that followed it. */
    if (agenda->held && step.id.save > ledger->last_save)
        ledger->newest = step;
    if (agenda->held || durable)
        ledger->last_save = MAX(ledger->last_save, step.id.save);
    /* An earlier job's replicas must not be what keeps this one from making progress. */
    bool skipped = agenda->call->action == PB__ROOT_CALL__ACTION__SNAPSHOT && !agenda->held;
    if (ledger->newest.step >= 0 && (!ledger->replicas || (skipped && ledger->copy_failed)))
        ledger->inherited = false;
    describe(agenda->coordinator, step, durable ? step : NO_STEP, message);
}

static void note_copy(struct coordinator *coordinator, const struct member *member,
                      const Pb__Report *report) {
    struct ledger *ledger = &coordinator->ledger;
    if (ledger->copying.step < 0 || !step_is(step_from_message(report->copied), ledger->copying))
        return;
    struct error err = {0};
    if (report->failure) {
        error_from_message(report->failure, &err);
        error_prefix(&err, "node %s", member->node);
        if (!coordinator->broken.code)
            warn_once(ledger, &ledger->warned_of_copy, "a snapshot was not replicated", &err);
        ledger->copy_failed = true;
        ledger->retry_ms = coordinator->host->now(coordinator->context) + RETRY_MS;
        ledger->inherited &= err.code != -ENOSPC;
    }
    if (--ledger->copies_due)
        return;
    if (!ledger->copy_failed && ledger->copying.id.save >= ledger->last_durable)
        ledger->replicated = ledger->copying;
    ledger->inherited &= ledger->copy_failed;
    ledger->copying = NO_STEP;
    announce(coordinator, NO_STEP);
}

static void answer_flush(const struct coordinator *coordinator, const struct member *member,
                         uint64_t ticket, Pb__Failure *failure, bool last) {
    Pb__Order order = PB__ORDER__INIT;
    order.kind = PB__ORDER__KIND__FLUSHED;
    order.sequence = ticket;
    order.failure = failure;
    order.closing = last;
    coordinator_send(coordinator, member, &order);
}

static void end_flush(struct coordinator *coordinator, struct step_id durable,
                      Pb__Failure *failure) {
    struct ledger *ledger = &coordinator->ledger;
    bool last = ledger->flush_is_last;
    ledger->flush_running = false;
    ledger->flushing = NO_STEP;
    if (checkpoint_id_same_attempt(durable.id, coordinator->first_id))
        note_durable(ledger, durable.id.save);
    announce(coordinator, durable);
    for (size_t i = 0; i < coordinator->members.count; i++) {
        struct member *member = &coordinator->members.at[i];
        if (last || member->flush_served)
            answer_flush(coordinator, member, member->flush_served, failure, last);
        member->flush_served = 0;
        member->flush_asked *= !last;
    }
    if (last)
        ledger_reset(ledger);
}

void ledger_report(struct coordinator *coordinator, struct member *member,
                   const Pb__Report *report) {
    struct ledger *ledger = &coordinator->ledger;
    if (report->kind == PB__REPORT__KIND__COPIED) {
        note_copy(coordinator, member, report);
    } else if (report->kind == PB__REPORT__KIND__FLUSHED) {
        if (ledger->flush_running)
            end_flush(coordinator, step_from_message(report->durable), report->failure);
    } else if (ledger->open) {
        member->flush_asked = report->sequence;
        ledger->flush_wanted = true;
        ledger->closing |= report->closing;
    } else {
        answer_flush(coordinator, member, report->sequence, NULL, false);
    }
    ledger_advance(coordinator);
}

/* When trainers die, what they have staged is still to become complete. */
static bool awaits_rounds(const struct coordinator *coordinator) {
    const struct agenda *agenda;
    TAILQ_FOREACH(agenda, &coordinator->agendas, link)
        if (coordinator->broken.code && agenda->call && agenda->round.phase != ROUND_OVER)
            return true;
    return false;
}

void ledger_advance(struct coordinator *coordinator) {
    struct ledger *ledger = &coordinator->ledger;
    if (!ledger->open)
        return;
    const struct member *keeper = &coordinator->members.at[coordinator->seats[0]];
    if (ledger->flush_wanted && !ledger->flush_running && !awaits_rounds(coordinator)) {
        for (size_t i = 0; i < coordinator->members.count; i++) {
            struct member *member = &coordinator->members.at[i];
            member->flush_served = member->flush_asked;
            member->flush_asked = 0;
        }
        ledger->flush_wanted = false;
        ledger->flush_running = true;
        ledger->flush_is_last = ledger->closing;
        ledger->flushing = ledger->newest;
        Pb__Order order = PB__ORDER__INIT;
        order.kind = PB__ORDER__KIND__FLUSH;
        order.step = ledger->newest.step < 0 ? INT64_MAX : ledger->newest.step;
        coordinator_send(coordinator, keeper, &order);
    }
    if (ledger->flush_running && keeper->lost) {
        Pb__Failure failure = error_to_message(&coordinator->broken);
        end_flush(coordinator, NO_STEP, &failure);
    }
    if (copy_is_due(coordinator))
        announce(coordinator, NO_STEP);
}
