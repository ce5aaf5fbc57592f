/* The members' host: the work of their rounds takes a random time, and may fail or hang. */
#include <stdio.h>

#include "tests/simulation/simulation.h"

struct round {
    struct member_round core;
    struct trainer *callers[NODE_RANKS_MAX]; /* NULL once answered or gone */
    struct node_plan *plan;
    bool copied, written, commit_begun, kept, stuck;
    bool skipped; /* as the coordinator has said */
};

struct node *node_of(const struct member *member) {
    return CONTAINER_OF(member, struct node, member);
}

static struct round *round_of(const struct member_round *core) {
    return CONTAINER_OF(core, struct round, core);
}

static struct call_record *record_of(const struct round *round) {
    return &world.calls[round->core.sequence];
}

static bool goes_to_storage(const struct round *round) {
    return member_round_has_action(&round->core, PB__ROOT_CALL__ACTION__SAVE);
}

static void send_report(struct round *round, const Pb__Report *report) {
    member_send(round->core.member, report);
}

void node_receive_call(struct node *node, struct trainer *trainer) {
    uint64_t sequence = trainer->next_call;
    struct member_round *core =
        member_round_for_call(&node->member, trainer->rank, &sequence, span_of("root"));
    promise(sequence == trainer->next_call, "a call has gone to another round");
    if (member_round_has_outcome(core)) {
        promise(core->state.failed, "a round has succeeded without one of its ranks");
        world.ending |= sequence < CALL_FIRST_STEP;
        trainer->next_call++;
        return;
    }
    const struct call_record *call = &world.calls[sequence];
    core->kind = call->kind;
    core->path = span_of("root");
    core->root = call->kind == KIND_LOAD ? NULL : &call->root;
    core->step = call->root.step;
    round_of(core)->callers[trainer - node->trainers] = trainer;
    trainer->waiting = true;
    member_round_count_call(core, trainer->rank);
}

void node_lose_trainer(struct node *node, struct trainer *trainer) {
    static const struct error cause = {-ECONNRESET, "a rank has exited"};
    struct member_round *core;
    TAILQ_FOREACH(core, &node->member.rounds, link) {
        struct trainer **caller = &round_of(core)->callers[trainer - node->trainers];
        if (*caller && !round_of(core)->copied)
            member_round_fail(core, trainer->rank, &cause);
        *caller = NULL;
    }
    trainer->gone = true;
    member_remove_rank(&node->member, trainer->rank, &cause);
}

/* Lets the ranks that are waiting in this round go on. */
static void release_trainers(struct round *round) {
    for (size_t i = 0; i < NODE_RANKS_MAX; i++) {
        struct trainer *trainer = round->callers[i];
        if (trainer && trainer->next_call == round->core.sequence) {
            trainer->waiting = false;
            trainer->next_call++;
        }
    }
}

/* ---- Actions ---- */

static void join(struct round *round) {
    struct node *node = node_of(round->core.member);
    Pb__Joined joined = PB__JOINED__INIT;
    struct buffer layout = {0};
    if (round->core.kind == KIND_SAVE) {
        struct rank_layout ranks[NODE_RANKS_MAX];
        for (uint32_t i = 0; i < node->trainer_count; i++)
            ranks[i] =
                (struct rank_layout){node->trainers[i].rank, node->trainers[i].layout, NULL, 0};
        MUST(node_layout_update(&node->member.layout, ranks, node->trainer_count, &layout, &err));
        joined.layout = to_binary(buffer_span(&layout));
    }
    Pb__RootOptions options = PB__ROOT_OPTIONS__INIT;
    options.memory = true;
    options.replicas = -1;
    vec_steps stored = {0};
    if (node == world.nodes)
        storage_list(&stored);
    struct root_facts facts = {PB__ROOT_JOIN__INIT, &stored};
    facts.join.options = &options;
    facts.join.root_id = world.root_id;
    ck_assert(member_round_join(&round->core, joined, facts));
    vec_free(&stored);
    buffer_free(&layout);
}

static void start(struct round *round, const Pb__Plan *plan) {
    struct node *node = node_of(round->core.member);
    struct machine *machine = node->machine;
    round->stuck = goes_wrong() && draw(3) == 0;
    if (round->core.kind == KIND_SAVE) {
        round->plan = node_plan_ref(node->member.plan);
        round->kept = !goes_wrong();
        world.replication_failed |= !round->kept;
    } else if (round->core.sequence == CALL_FIND) {
        message_free(machine->offers);
        machine->offers = message_copy(plan->offers);
        trainers_choose_offer(plan->offers);
    } else if (round->core.sequence == CALL_ADOPT) {
        snapshots_adopt(&machine->cache, machine->offers, round->core.root);
        message_free(machine->offers);
        machine->offers = NULL;
    }
}

static void report_ready(struct round *round) {
    Pb__Ready ready = PB__READY__INIT;
    ready.kept = round->kept;
    record_of(round)->ready_nodes++;
    send_report(round, REPORT(round->core.sequence, READY, ready, &ready));
}

/* As a root's maintenance does. */
static void adopt_on_storage(struct machine *machine, const Pb__RootCall *adopted) {
    world.root_id += !adopted->snapshot.len;
    machine->lineage = (struct lineage){world.root_id, NO_STEP};
    for (size_t i = 0; i < world.storage.count; i++)
        if (world.storage.at[i].name.step <= adopted->step)
            machine->lineage.base = world.storage.at[i].name;
}

static void all_ready(struct round *round) {
    promise(record_of(round)->ready_nodes == world.node_count,
            "a round goes on before every node is ready");
    if (round->core.kind == KIND_SAVE) {
        promise(round->copied, "a save is called staged before its copy");
        release_trainers(round);
    }
    if (round->core.sequence == CALL_ADOPT && node_of(round->core.member) == world.nodes)
        adopt_on_storage(world.nodes->machine, round->core.root);
}

static void keep_snapshot(struct round *round) {
    struct node *node = node_of(round->core.member);
    struct step_id step = {round->core.step, round->core.id};
    if (!node->member.cache) {
        member_round_fail(&round->core, -1, &(struct error){-ECANCELED, "the root is closed"});
        return;
    }
    struct snapshot *snapshot = snapshots_add(node->member.cache, step, world.world_size);
    for (uint32_t i = 0; i < node->trainer_count; i++)
        snapshot_add_content(snapshot, node->trainers[i].rank, false,
                             (struct content){world.attempt, step.step});
}

static void report_finished(struct round *round) {
    const struct node *node = node_of(round->core.member);
    uint32_t ranks[NODE_RANKS_MAX], slots[NODE_RANKS_MAX], checksums[NODE_RANKS_MAX] = {0};
    uint64_t sizes[NODE_RANKS_MAX], offsets[NODE_RANKS_MAX];
    size_t count = round->plan ? node->trainer_count : 0;
    for (size_t i = 0; i < count; i++) {
        const struct shard_file *file = round->plan->ranks[i].files.files.at;
        ranks[i] = node->trainers[i].rank;
        slots[i] = file->slot;
        sizes[i] = file->size;
        offsets[i] = file->header.count;
    }
    Pb__WrittenFiles files = {PROTOBUF_C_MESSAGE_INIT(&pb__written_files__descriptor),
                              count,
                              ranks,
                              count,
                              slots,
                              count,
                              sizes,
                              count,
                              offsets,
                              count,
                              checksums};
    if (round->kept)
        keep_snapshot(round);
    if (!round->core.state.failed)
        send_report(round, REPORT(round->core.sequence, FINISHED, finished, &files));
}

/* A node that has lost its coordinator cannot know the outcome, and reports a failure. */
static void check_outcome(struct round *round, const Pb__Order *order) {
    struct call_record *call = record_of(round);
    if (!round->core.state.failed) {
        promise(order && order->body_case == PB__ORDER__BODY_SUCCEEDED,
                "a round succeeds that the coordinator has not ended");
        promise(!call->failed, "the ranks get different outcomes");
        promise(call->committed || !goes_to_storage(round), "a save succeeds without a commit");
        call->succeeded = true;
        round->skipped = order && order->succeeded->skipped;
    } else if (!round->core.member->coordinator_lost) {
        promise(!call->succeeded && !call->committed, "the ranks get different outcomes");
        call->failed = true;
    }
}

static void perform(struct member_round *core, enum member_action action, const Pb__Order *order) {
    struct round *round = round_of(core);
    switch (action) {
    case DO_JOIN:
        join(round);
        break;
    case DO_START:
        start(round, order->plan);
        break;
    case DO_REPORT_READY:
        report_ready(round);
        break;
    case DO_CONTINUE:
        all_ready(round);
        break;
    case DO_REPORT_FINISHED:
        report_finished(round);
        break;
    case DO_END:
        check_outcome(round, order);
        break;
    default:
        break;
    }
}

static struct member_round *new_round(struct member *member) {
    (void)member;
    struct round *round = calloc(1, sizeof *round);
    return round ? &round->core : NULL;
}

static void free_round(struct member_round *core) {
    node_plan_unref(round_of(core)->plan);
    free(round_of(core));
}

static struct round_wait waiting_for(const struct member_round *core) {
    struct round_wait wait = {0};
    if (round_of(core)->stuck)
        snprintf(wait.what.text, sizeof wait.what.text, "storage");
    return wait;
}

static void notify(struct member *member, struct member_round *core, const Pb__Order *order) {
    (void)member;
    if (order->body_case == PB__ORDER__BODY_COMMIT_BEGUN)
        round_of(core)->commit_begun = true;
}

const struct member_host simulated_member_host = {
    world_now_ms, network_send_report, new_round, free_round, perform, waiting_for, notify};

/* ---- Work ---- */

/* Returns whether the round may join. */
static bool claim_root(struct round *round) {
    struct node *node = node_of(round->core.member);
    struct cache_policy *cache = &node->machine->cache;
    if (!round->core.root)
        return true;
    if (!node->member.cache && cache_policy_is_idle(cache))
        cache_policy_claim(cache, &node->member);
    bool claimed = node->member.cache && cache->phase == CACHE_IN_USE;
    if (!claimed && member_is_broken(&node->member))
        member_round_fail(&round->core, -1, &node->member.broken);
    return claimed && !member_round_follows_snapshot(&round->core) &&
           (node != world.nodes || storage_take_lease(node->machine));
}

/* Returns whether the round has done all its work. */
static bool write_files(struct round *round) {
    if (!round->commit_begun && node_of(round->core.member) == world.nodes) {
        round->commit_begun = true;
        send_report(round, REPORT(round->core.sequence, COMMIT_BEGUN, commit_begun, EMPTY_BODY));
    }
    record_of(round)->written_nodes += round->commit_begun;
    return round->written = round->commit_begun;
}

static bool load_tensors(struct round *round) {
    const Pb__Offer *offer = world.resumed;
    if (!round->core.state.all_ready)
        return false;
    struct content content = {0, -1};
    if (offer && offer->in_memory)
        content = content_of(step_from_message(offer->step), offer->holders, offer->n_holders);
    for (size_t i = 0; offer && !offer->in_memory && i < world.storage.count; i++)
        if (world.storage.at[i].name.step == offer->step->step)
            content = world.storage.at[i].content;
    if (offer && content.step < 0) {
        member_round_fail(&round->core, -1, &(struct error){-EREMOTEIO, "a holder is lost"});
        return false;
    }
    for (size_t i = 0; i < NODE_RANKS_MAX; i++)
        if (round->callers[i])
            round->callers[i]->content = content;
    return round->copied = true;
}

static bool finish_work(struct round *round) {
    return round->core.kind == KIND_LOAD     ? load_tensors(round)
           : round->core.kind == KIND_RESUME ? round->core.state.all_ready
                                             : !goes_to_storage(round) || write_files(round);
}

static void remove_files(struct round *round) {
    record_of(round)->written_nodes -= round->written;
    round->written = false;
}

static void conclude(struct round *round) {
    const struct member_round *core = &round->core;
    bool first_node = node_of(core->member) == world.nodes;
    if (core->state.failed) {
        if (!member_round_may_yet_commit(core))
            remove_files(round);
        world.ending |= core->sequence < CALL_FIRST_STEP;
        world.counts.failed_rounds += first_node;
        world.counts.timeouts += first_node && core->error.code == -ETIMEDOUT;
    } else if (core->kind == KIND_SAVE && !round->skipped) {
        world.complete = MAX(world.complete, core->step);
        world.counts.snapshots += first_node && !goes_to_storage(round);
    }
    release_trainers(round);
    memset(round->callers, 0, sizeof round->callers);
}

static void work_on(struct round *round) {
    struct member_round *core = &round->core;
    if (core->state.phase != MEMBER_GATHERING && goes_wrong() && draw(20) == 0)
        member_round_fail(core, -1, &(struct error){-EIO, "something has failed"});
    switch (core->state.phase) {
    case MEMBER_PREPARING:
        if (claim_root(round))
            member_round_step(core, ON_PREPARED);
        break;
    case MEMBER_COPYING:
        round->copied = core->kind == KIND_SAVE;
        member_round_step(core, ON_READY);
        break;
    case MEMBER_READY:
        if (!round->stuck && finish_work(round))
            member_round_step(core, ON_FINISHED);
        break;
    case MEMBER_STOPPING:
        remove_files(round);
        member_round_step(core, ON_IDLE);
        break;
    case MEMBER_ENDING:
        conclude(round);
        member_round_step(core, ON_IDLE);
        break;
    default:
        break;
    }
}

void node_sweep(struct node *node) {
    struct member_round *core;
    TAILQ_FOREACH(core, &node->member.rounds, link)
        if (draw(goes_to_storage(round_of(core)) && core->state.phase == MEMBER_READY ? 30 : 2) ==
            0)
            work_on(round_of(core));
}
