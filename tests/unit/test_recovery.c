/* Snapshots, replicas and resumes in the simulation. Machines outlive attempts, which are cut off
 * at any moment and start again on any of them. What a staging buffer really holds is recorded
 * beside the ids that the coordinator goes by. */
#include "daemon/snapshot/survey.h"
#include "tests/unit/simulation.h"

enum {
    MACHINES = 6,
    SHELF = 16,
    FIND = 0,
    ADOPT = 1,
};

struct content {
    int attempt;
    int64_t step;
};

/* Pieces are bits, by rank; the manifest's is the world size. */
struct held {
    struct step_id name;
    struct content content;
    uint32_t world_size, own, replicas;
    bool pending, inherited;
};

struct machine {
    struct held shelf[SHELF];
    size_t count;
};

struct member {
    struct machine *machine;
    uint64_t sequence;
    bool joined, planned, ready, finished, room, aborted, stopped;
    struct step_id saving, copying, chosen, spare;
};

static struct machine machines[MACHINES];
static struct member members[MACHINES];
static int attempt;
static bool one_is_lost, copy_has_failed;
/* What a resume must reach if the trainers die, and if one machine is lost too. */
static int64_t resumed, complete, replicated;
static unsigned resumes, resumes_from_replicas;

static struct held *find(struct machine *machine, struct checkpoint_id id) {
    for (size_t i = 0; i < machine->count; i++)
        if (checkpoint_id_equal(machine->shelf[i].name.id, id))
            return &machine->shelf[i];
    return NULL;
}

static bool same_content(struct content a, struct content b) {
    return a.attempt == b.attempt && a.step == b.step;
}

/* By what the staging buffers hold, among the job's machines but one; or 0. */
static int64_t newest_whole(uint32_t without) {
    int64_t newest = 0;
    for (uint32_t n = 0; n < world.count; n++) {
        for (size_t i = 0; i < members[n].machine->count; i++) {
            const struct held *held = &members[n].machine->shelf[i];
            uint32_t pieces = 0;
            for (uint32_t m = 0; m < world.count; m++)
                for (size_t j = 0; m != without && j < members[m].machine->count; j++) {
                    const struct held *other = &members[m].machine->shelf[j];
                    if (same_content(other->content, held->content))
                        pieces |= other->own | other->replicas;
                }
            if (pieces == (2u << held->world_size) - 1)
                newest = MAX(newest, held->content.step);
        }
    }
    return newest;
}

static int64_t step_of(uint64_t sequence) {
    return sequence == FIND ? -1 : resumed + (int64_t)(sequence - ADOPT);
}

static void list_shelf(const struct machine *machine, Pb__Inventory *inventory) {
    static Pb__Holding holdings[SHELF], *listed[SHELF];
    static Pb__Step steps[SHELF];
    static Pb__Piece pieces[SHELF][MACHINES + 1], *lists[SHELF][MACHINES + 1];
    static Pb__Label label = {PROTOBUF_C_MESSAGE_INIT(&pb__label__descriptor), .root = 1};
    inventory->holdings = listed;
    inventory->n_holdings = machine->count;
    for (size_t i = 0; i < machine->count; i++) {
        const struct held *held = &machine->shelf[i];
        pb__holding__init(listed[i] = &holdings[i]);
        steps[i] = step_to_message(&held->name);
        holdings[i].step = &steps[i];
        holdings[i].world_size = held->world_size;
        holdings[i].label = (held->own | held->replicas) >> held->world_size ? &label : NULL;
        holdings[i].pieces = lists[i];
        for (uint32_t rank = 0; rank <= held->world_size; rank++) {
            pb__piece__init(&pieces[i][rank]);
            pieces[i][rank].rank = rank;
            pieces[i][rank].replica = (held->replicas >> rank & 1) != 0;
            if ((held->own | held->replicas) >> rank & 1)
                lists[i][holdings[i].n_pieces++] = &pieces[i][rank];
        }
    }
}

static void join(struct node *node, const struct member *member) {
    Pb__RootOptions options = PB__ROOT_OPTIONS__INIT;
    options.memory = true;
    options.replicas = -1;
    Pb__RootCall call = PB__ROOT_CALL__INIT;
    call.action = member->sequence == FIND    ? PB__ROOT_CALL__ACTION__FIND
                  : member->sequence == ADOPT ? PB__ROOT_CALL__ACTION__ADOPT
                                              : PB__ROOT_CALL__ACTION__SNAPSHOT;
    call.step = step_of(member->sequence);
    Pb__Inventory inventory = PB__INVENTORY__INIT;
    list_shelf(member->machine, &inventory);
    Pb__RootJoin root = PB__ROOT_JOIN__INIT;
    root.call = &call;
    root.options = &options;
    root.inventory = &inventory;
    root.root_id = 1;
    Pb__Report report = PB__REPORT__INIT;
    report.is_load = true;
    report.root = &root;
    if (member->sequence > ADOPT)
        node_join(node, member->sequence, &root);
    else
        node_report(node, PB__REPORT__KIND__JOINED, member->sequence, &report);
}

static void fetch_replicas(struct node *node, struct member *member) {
    struct held *own = find(member->machine, member->copying.id);
    struct machine *before = members[(node->rank + world.count - 1) % world.count].machine;
    const struct held *theirs = find(before, member->copying.id);
    Pb__Step step = step_to_message(&member->copying);
    Pb__Report report = PB__REPORT__INIT;
    report.copied = &step;
    if (!own || !theirs || goes_wrong())
        report.failure = &(Pb__Failure)PB__FAILURE__INIT;
    else
        own->replicas |= theirs->own;
    ck_assert(!own || !theirs || same_content(own->content, theirs->content));
    copy_has_failed |= report.failure != NULL;
    node_report(node, PB__REPORT__KIND__COPIED, 0, &report);
    member->copying = NO_STEP;
}

static void finish(struct node *node, const struct member *member) {
    struct machine *machine = member->machine;
    if (member->sequence <= ADOPT) {
        node_report(node, PB__REPORT__KIND__FINISHED, member->sequence, NULL);
        return;
    }
    if (member->room) {
        ck_assert_uint_lt(machine->count, SHELF);
        machine->shelf[machine->count++] = (struct held){member->saving,
                                                         {attempt, member->saving.step},
                                                         world.count,
                                                         1u << node->rank,
                                                         .pending = true};
    }
    node_finish(node, member->sequence);
}

static void action(struct node *node) {
    struct member *member = &members[node->rank];
    if (!one_is_lost && member->sequence > ADOPT && goes_wrong() && draw(20) == 0) {
        node->dead = one_is_lost = true;
        member->machine->count = 0;
    } else if (member->copying.step >= 0 && draw(30) == 0) {
        fetch_replicas(node, member);
    } else if (member->aborted && !member->stopped) {
        member->stopped = true;
        node_report(node, PB__REPORT__KIND__STOPPED, member->sequence, NULL);
    } else if (!node->complete || member->aborted || member->sequence >= node->broken_from) {
        return;
    } else if (!member->joined) {
        member->joined = true;
        join(node, member);
    } else if (member->sequence > ADOPT && !member->finished && goes_wrong() && draw(5) == 0) {
        node_report(node, PB__REPORT__KIND__FAILED, member->sequence, NULL);
    } else if (member->planned && !member->ready) {
        Pb__Report report = PB__REPORT__INIT;
        member->ready = true;
        report.held = member->room = !goes_wrong();
        node_report(node, PB__REPORT__KIND__READY, member->sequence, &report);
    } else if (member->ready && !member->finished) {
        member->finished = true;
        finish(node, member);
    }
}

static void check_offers(struct member *member, const Pb__Offers *offers) {
    member->chosen = member->spare = NO_STEP;
    for (size_t i = offers->n_offers; i--;) {
        const Pb__Offer *offer = offers->offers[i];
        member->chosen = step_from_message(offer->step);
        member->spare = offer->doubled ? member->chosen : member->spare;
        struct content first = {0};
        for (uint32_t rank = 0; rank < offer->n_holders; rank++) {
            const struct held *held =
                find(members[offer->holders[rank]].machine, member->chosen.id);
            ck_assert(held && (held->own | held->replicas) >> rank & 1);
            first = rank ? first : held->content;
            ck_assert_msg(same_content(held->content, first) && first.step == member->chosen.step,
                          "a resume would mix steps or attempts");
            resumes_from_replicas += i == 0 && !(held->own >> rank & 1);
        }
    }
    resumed = complete = MAX(member->chosen.step, 0);
    replicated = MAX(member->spare.step, 0);
    resumes += resumed > 0;
    ck_assert_int_eq(resumed, newest_whole(NO_INDEX));
}

static void keep_only(struct machine *machine, const struct step_id *kept, size_t count,
                      bool inherited) {
    for (size_t i = machine->count; i--;) {
        const struct held *held = &machine->shelf[i];
        bool stays = held->inherited ? inherited : held->pending;
        for (size_t k = 0; k < count; k++)
            stays |= step_is(kept[k], held->name);
        if (!stays)
            machine->shelf[i] = machine->shelf[--machine->count];
    }
}

static void keep(struct member *member, const Pb__Keeping *keeping) {
    struct held *ended = find(member->machine, step_from_message(keeping->ended).id);
    if (ended)
        ended->pending = false;
    struct step_id kept[4];
    ck_assert_uint_le(keeping->n_kept, COUNT_OF(kept));
    for (size_t i = 0; i < keeping->n_kept; i++)
        kept[i] = step_from_message(keeping->kept[i]);
    keep_only(member->machine, kept, keeping->n_kept, keeping->inherited);
    /* An earlier attempt's replicas give way if there is no room and no new ones can be made. */
    if (copy_has_failed && !keeping->inherited && replicated <= resumed)
        replicated = 0;
    replicated = MAX(replicated, keeping->replicated->step);
    if (keeping->copy)
        member->copying = step_from_message(keeping->copy);
}

static void obey(struct node *node, const Pb__Order *order) {
    struct member *member = &members[node->rank];
    if (node->dead)
        return;
    if (order->keeping)
        keep(member, order->keeping);
    if (order->kind == PB__ORDER__KIND__KEEP || order->sequence != member->sequence)
        return;
    member->aborted |= order->failure != NULL;
    if (order->kind == PB__ORDER__KIND__PLAN) {
        member->planned = true;
        member->saving = (struct step_id){.step = step_of(member->sequence)};
        checkpoint_id_read(&member->saving.id, from_binary(order->checkpoint_id));
        if (member->sequence == FIND)
            check_offers(member, order->offers);
        if (member->sequence == ADOPT)
            keep_only(member->machine, (struct step_id[]){member->chosen, member->spare}, 2, false);
    } else if (order->kind == PB__ORDER__KIND__END) {
        struct held *own = find(member->machine, member->saving.id);
        if (order->failure && own)
            *own = member->machine->shelf[--member->machine->count];
        if (!order->failure && !order->skipped && member->sequence > ADOPT)
            complete = MAX(complete, member->saving.step);
        *member = (struct member){member->machine,          member->sequence + 1,
                                  .saving = NO_STEP,        .copying = member->copying,
                                  .chosen = member->chosen, .spare = member->spare};
    }
}

static int keep_manifest(void *context, struct checkpoint_id id, struct span manifest,
                         struct error *error) {
    (void)context;
    struct held *held = find(members[0].machine, id);
    if (!held || !manifest.size)
        return error_set(error, -ECANCELED, "the machine is lost");
    held->own |= 1u << held->world_size;
    return 0;
}

static void check_promises(void) {
    if (!one_is_lost)
        ck_assert_int_ge(newest_whole(NO_INDEX), complete);
    for (uint32_t lost = 0; lost < (one_is_lost ? 1 : world.count); lost++)
        if (newest_whole(one_is_lost ? NO_INDEX : lost) < replicated)
            ck_abort_msg("the loss of one node would cost the replicated step");
}

static void run_attempt(uint32_t count) {
    static const struct behaviour behaviour = {action, obey, NULL, keep_manifest};
    for (uint32_t i = 0, first = (uint32_t)draw(MACHINES) * !draw(3); i < count; i++) {
        struct machine *machine = &machines[(first + i) % MACHINES];
        members[i] = (struct member){machine, .saving = NO_STEP, .copying = NO_STEP};
        for (size_t held = 0; held < machine->count; held++)
            machine->shelf[held].inherited = true;
    }
    attempt++;
    one_is_lost = copy_has_failed = false;
    resumed = complete = replicated = 0;
    world_begin(count, 20 + (unsigned)draw(200), &behaviour);
    for (uint64_t sweeps = draw(600); sweeps; sweeps--) {
        world_sweep();
        check_promises();
    }
    world_end();
}

START_TEST(a_resume_takes_the_newest_whole_step_and_never_mixes) {
    seed(_i);
    memset(machines, 0, sizeof machines);
    resumes = resumes_from_replicas = 0;
    for (uint32_t run = 0, count = 3; run < 60; run++)
        run_attempt(count = draw(4) ? count : 1 + (uint32_t)draw(MACHINES));
    ck_assert(resumes > 20 && resumes_from_replicas > 0);
}
END_TEST

SUITE("recovery", {&a_resume_takes_the_newest_whole_step_and_never_mixes, 5})
