#include "daemon/core/coordinator/internal.h"

enum {
    KEY_SIZE = 32,
    RETRY_MS = 2000,
};

void snapshot_policy_reset(struct snapshot_policy *policy) {
    message_free(policy->servers);
    buffer_free(&policy->warnings);
    *policy = (struct snapshot_policy){.newest = NO_STEP,
                                       .flushing = NO_STEP,
                                       .replicating = NO_STEP,
                                       .replicated = NO_STEP,
                                       .inherited = true};
}

static int list_servers(const struct coordinator_round *round, Pb__ServerList **out,
                        struct error *err) {
    const struct coordinator *coordinator = round->coordinator;
    size_t count = coordinator->members.count;
    uint8_t key[KEY_SIZE];
    Pb__ServerList servers = PB__SERVER_LIST__INIT;
    servers.n_hosts = servers.n_ports = count;
    servers.hosts = new_array(count, sizeof *servers.hosts);
    servers.ports = new_array(count, sizeof *servers.ports);
    servers.key = (ProtobufCBinaryData){sizeof key, key};
    servers.plain = true;
    bool ok = servers.hosts && servers.ports && coordinator->host->make_key(key, sizeof key);
    for (size_t i = 0; ok && i < count; i++) {
        const struct member_record *member = &coordinator->members.at[i];
        const Pb__RootJoin *join = round->joined[member->position]->joined->root;
        const char *seen = member->position ? coordinator->host->peer_host(member->peer) : "";
        servers.hosts[member->position] = *join->host ? join->host : (char *)seen;
        servers.ports[member->position] = join->port;
        servers.plain &= join->plain;
    }
    *out = ok ? message_copy(&servers) : NULL;
    free(servers.hosts);
    free(servers.ports);
    return *out ? 0 : error_memory(err);
}

int snapshot_policy_plan(struct coordinator_round *round, struct error *err) {
    struct coordinator *coordinator = round->coordinator;
    struct snapshot_policy *policy = &coordinator->policy;
    bool needs_servers = !policy->open;
    for (size_t i = 0; i < coordinator->members.count; i++)
        needs_servers |= round->joined[i]->joined->root->needs_servers;
    policy->open = true;
    policy->options = root_options_of(round->joined[0]->joined->root->options);
    if (round->call->action == PB__ROOT_CALL__ACTION__ADOPT) {
        policy->newest = policy->replicating = policy->replicated = NO_STEP;
        policy->inherited = true;
    }
    message_free(policy->servers);
    policy->servers = NULL;
    return needs_servers ? list_servers(round, &policy->servers, err) : 0;
}

static void warn_once(struct snapshot_policy *policy, bool *warned, const char *start,
                      const struct error *cause) {
    if (!*warned) {
        buffer_print(&policy->warnings, "%s: %s", start, cause->message);
        buffer_add(&policy->warnings, "", 1);
    }
    *warned = true;
}

/* A node holds three snapshots: the one that is replicated, the one that is being replicated, and
 * the next. For the first two it also holds other nodes' replicas. */
static int check_memory(const struct coordinator_round *round, uint32_t replicas,
                        struct error *err) {
    const struct coordinator *coordinator = round->coordinator;
    size_t count = coordinator->members.count;
    for (size_t i = 0; replicas && i < count; i++) {
        const struct member_record *member = &coordinator->members.at[i];
        const Pb__Ready *own = round->ready[member->position]->ready;
        uint64_t needed = 3 * own->size;
        for (size_t back = 1; back <= replicas; back++)
            needed += 2 * round->ready[(member->position + count - back) % count]->ready->size;
        if (needed > own->memory_limit)
            return error_set(
                err, -ENOMEM,
                "with replicas, node %s needs %s of memory for snapshots and may use "
                "%s; raise --memory (DCPD_MEMORY) or free some, or ask for no replicas",
                member->node, show_size(needed).text, show_size(own->memory_limit).text);
    }
    return 0;
}

int snapshot_policy_check_memory(struct coordinator_round *round, struct error *err) {
    struct snapshot_policy *policy = &round->coordinator->policy;
    int32_t requested = policy->options.replicas;
    uint32_t replicas = MIN(requested < 0 ? 1 : (uint32_t)requested,
                            (uint32_t)round->coordinator->members.count - 1);
    int r = check_memory(round, replicas, err);
    policy->replicas = r < 0 ? 0 : replicas;
    if (r < 0 && requested < 0)
        warn_once(policy, &policy->warned_of_memory, "snapshots are not replicated", err);
    return requested < 0 || round->call->action == PB__ROOT_CALL__ACTION__SAVE ? 0 : r;
}

static bool replication_is_due(const struct coordinator *coordinator) {
    const struct snapshot_policy *policy = &coordinator->policy;
    return policy->replicas && policy->replicating.step < 0 && policy->newest.step >= 0 &&
           !step_is(policy->newest, policy->replicated) && !policy->closing &&
           !coordinator->broken.code && coordinator->host->now_ms() >= policy->retry_ms;
}

/* Fills a Keep order, which also starts the next replication if that is due. */
static void describe_kept(struct coordinator *coordinator, struct step_id ended,
                          struct step_id durable, struct keep_message *message) {
    struct snapshot_policy *policy = &coordinator->policy;
    bool starts = replication_is_due(coordinator);
    if (starts) {
        policy->replicating = policy->newest;
        policy->replicas_due = coordinator->members.count;
        policy->replication_failed = false;
    }
    *message = (struct keep_message){.keep = PB__KEEP__INIT,
                                     .ids = {policy->newest, policy->flushing, policy->replicating,
                                             policy->replicated, ended, durable}};
    for (size_t i = 0; i < COUNT_OF(message->ids); i++)
        message->steps[i] = step_to_message(&message->ids[i]);
    for (size_t i = 0; i < COUNT_OF(message->kept); i++)
        message->kept[i] = &message->steps[i];
    Pb__Keep *keep = &message->keep;
    keep->kept = message->kept;
    keep->n_kept = COUNT_OF(message->kept);
    keep->inherited = policy->inherited;
    keep->replicate = starts ? &message->steps[2] : NULL;
    keep->replicas = policy->replicas;
    keep->replicated = &message->steps[3];
    keep->ended = &message->steps[4];
    keep->durable = durable.step >= 0 ? &message->steps[5] : NULL;
}

static void send_keep(struct coordinator *coordinator, struct step_id durable) {
    struct keep_message message;
    describe_kept(coordinator, NO_STEP, durable, &message);
    send_order(coordinator, NULL, ORDER(0, KEEP, keep, &message.keep));
}

/* What was saved before a durable step is of no more use. */
static void note_durable(struct snapshot_policy *policy, uint64_t save) {
    policy->last_durable = MAX(policy->last_durable, save);
    if (policy->newest.id.save < save)
        policy->newest = NO_STEP;
    if (policy->replicated.id.save < save)
        policy->replicated = NO_STEP;
    policy->inherited = false;
}

void snapshot_policy_saved(struct coordinator_round *round, struct keep_message *message) {
    struct snapshot_policy *policy = &round->coordinator->policy;
    struct step_id step = {round->call->step, round->id};
    bool durable = round->call->action == PB__ROOT_CALL__ACTION__SAVE;
    if (durable)
        note_durable(policy, step.id.save);
    /* A slow save may end after the snapshots that followed it. */
    if (round->kept && step.id.save > policy->last_save)
        policy->newest = step;
    if (round->kept || durable)
        policy->last_save = MAX(policy->last_save, step.id.save);
    /* An earlier job's replicas must not be what keeps this one from making progress. */
    bool skipped = round->call->action == PB__ROOT_CALL__ACTION__SNAPSHOT && !round->kept;
    if (policy->newest.step >= 0 && (!policy->replicas || (skipped && policy->replication_failed)))
        policy->inherited = false;
    describe_kept(round->coordinator, step, durable ? step : NO_STEP, message);
}

static void count_replica(struct coordinator *coordinator, const struct member_record *member,
                          const Pb__Replicated *report) {
    struct snapshot_policy *policy = &coordinator->policy;
    if (policy->replicating.step < 0 ||
        !step_is(step_from_message(report->step), policy->replicating))
        return;
    struct error err = {0};
    if (report->failure) {
        error_from_message(report->failure, &err);
        error_prefix(&err, "node %s", member->node);
        if (!coordinator->broken.code)
            warn_once(policy, &policy->warned_of_replication, "a snapshot was not replicated",
                      &err);
        policy->replication_failed = true;
        policy->retry_ms = coordinator->host->now_ms() + RETRY_MS;
        policy->inherited &= err.code != -ENOSPC;
    }
    if (--policy->replicas_due)
        return;
    if (!policy->replication_failed && policy->replicating.id.save >= policy->last_durable)
        policy->replicated = policy->replicating;
    policy->inherited &= policy->replication_failed;
    policy->replicating = NO_STEP;
    send_keep(coordinator, NO_STEP);
}

void snapshot_policy_replicated(struct coordinator *coordinator, const struct member_record *member,
                                const Pb__Replicated *report) {
    count_replica(coordinator, member, report);
    snapshot_policy_advance(coordinator);
}

static void answer_flush(const struct coordinator *coordinator, const struct member_record *member,
                         uint64_t number, Pb__Failure *failure, bool last) {
    Pb__Flushed flushed = PB__FLUSHED__INIT;
    flushed.number = number;
    flushed.failure = failure;
    flushed.closing = last;
    send_order(coordinator, member, ORDER(0, FLUSHED, flushed, &flushed));
}

static void end_flush(struct coordinator *coordinator, struct step_id durable,
                      Pb__Failure *failure) {
    struct snapshot_policy *policy = &coordinator->policy;
    bool last = policy->flush_is_last;
    policy->flush_running = false;
    policy->flushing = NO_STEP;
    if (checkpoint_id_same_attempt(durable.id, coordinator->first_id))
        note_durable(policy, durable.id.save);
    send_keep(coordinator, durable);
    for (size_t i = 0; i < coordinator->members.count; i++) {
        struct member_record *member = &coordinator->members.at[i];
        if (last || member->flush_served)
            answer_flush(coordinator, member, member->flush_served, failure, last);
        member->flush_served = 0;
        member->flush_requested *= !last;
    }
    if (last)
        snapshot_policy_reset(policy);
}

void snapshot_policy_flush_wanted(struct coordinator *coordinator, struct member_record *member,
                                  const Pb__FlushWanted *wanted) {
    struct snapshot_policy *policy = &coordinator->policy;
    if (!policy->open) {
        answer_flush(coordinator, member, wanted->number, NULL, false);
        return;
    }
    member->flush_requested = wanted->number;
    policy->flush_wanted = true;
    policy->closing |= wanted->closing;
    snapshot_policy_advance(coordinator);
}

void snapshot_policy_flush_ended(struct coordinator *coordinator, const Pb__FlushEnded *ended) {
    if (coordinator->policy.flush_running)
        end_flush(coordinator, step_from_message(ended->durable), ended->failure);
    snapshot_policy_advance(coordinator);
}

/* When trainers die, the flush waits until the saves that they have staged are complete. */
static bool awaits_rounds(const struct coordinator *coordinator) {
    const struct coordinator_round *round;
    TAILQ_FOREACH(round, &coordinator->rounds, link)
        if (coordinator->broken.code && round->call && round->state.phase != ROUND_OVER)
            return true;
    return false;
}

void snapshot_policy_advance(struct coordinator *coordinator) {
    struct snapshot_policy *policy = &coordinator->policy;
    if (!policy->open)
        return;
    const struct member_record *first_member =
        &coordinator->members.at[coordinator->member_of_rank[0]];
    if (policy->flush_wanted && !policy->flush_running && !awaits_rounds(coordinator)) {
        for (size_t i = 0; i < coordinator->members.count; i++) {
            struct member_record *member = &coordinator->members.at[i];
            member->flush_served = member->flush_requested;
            member->flush_requested = 0;
        }
        policy->flush_wanted = false;
        policy->flush_running = true;
        policy->flush_is_last = policy->closing;
        policy->flushing = policy->newest;
        Pb__Flush flush = PB__FLUSH__INIT;
        flush.up_to = policy->newest.step < 0 ? INT64_MAX : policy->newest.step;
        send_order(coordinator, first_member, ORDER(0, FLUSH, flush, &flush));
    }
    if (policy->flush_running && first_member->lost) {
        Pb__Failure failure = error_to_message(&coordinator->broken);
        end_flush(coordinator, NO_STEP, &failure);
    }
    if (replication_is_due(coordinator))
        send_keep(coordinator, NO_STEP);
}
